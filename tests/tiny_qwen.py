"""Tiny random Qwen3-VL and Qwen3.5 checkpoints, made by transformers' own classes."""

import json
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

TOKENIZER = Path(__file__).parent / "golden/molmo2/qwen3/checkpoint/tokenizer.json"
END_OF_TEXT, END_OF_TURN, LAST_TOKEN = 600, 602, 625
IMAGE_PAD = 612
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
ROLES = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "image_mean": [0.5, 0.45, 0.4],
    "image_std": [0.5, 0.4, 0.45],
    "patch_size": 16,
    "merge_size": 2,
    "temporal_patch_size": 2,
    "size": {"shortest_edge": 4096, "longest_edge": 1 << 20},
}

_TEXT = {
    "vocab_size": 640,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
}
_ROPE = {"rope_type": "default", "rope_theta": 1000.0, "mrope_interleaved": True, "mrope_section": [6, 5, 5]}
_VISION = {
    "depth": 4,
    "hidden_size": 64,
    "intermediate_size": 80,  # as 4304 in the real ones, no multiple of 32
    "num_heads": 2,
    "out_hidden_size": 96,
    "num_position_embeddings": 36,
}
_MARKERS = {
    "vision_start_token_id": 609,
    "vision_end_token_id": 610,
    "image_token_id": IMAGE_PAD,
    "video_token_id": 613,
}
CONFIGS = {
    "qwen3_vl": {
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "tie_word_embeddings": False,
        "text_config": _TEXT | {"head_dim": 32, "rope_parameters": _ROPE},
        "vision_config": _VISION | {"deepstack_visual_indexes": [1, 2]},
    },
    "qwen3_5": {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "tie_word_embeddings": True,
        "text_config": _TEXT
        | {
            "head_dim": 64,
            "rope_parameters": _ROPE | {"partial_rotary_factor": 0.5},
            "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 6,
            "linear_key_head_dim": 32,
            "linear_value_head_dim": 32,
            "mtp_num_hidden_layers": 1,
        },
        "vision_config": _VISION,
    },
}


def _random_like(name, weight):
    """Every tensor matters to the output, and holds values that bfloat16 can store."""
    if weight.dim() > 1:
        values = torch.randn_like(weight) * weight[0].numel() ** -0.5
    elif name.endswith("weight") and weight.mean() > 0.5:
        values = 1 + 0.3 * torch.randn_like(weight)
    else:
        values = 0.3 * torch.randn_like(weight)
    return values.bfloat16().float()


def new_model(kind):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **json.loads(json.dumps(CONFIGS[kind])), **_MARKERS)
    model = AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.copy_(_random_like(name, weight))
    return model


@cache
def _released(kind):
    model = new_model(kind)
    weights = dict(model.named_parameters())
    if kind == "qwen3_5":  # transformers has no multi-token layer; it is shaped as a block with attention
        block, width = "model.language_model.layers.2.", _TEXT["hidden_size"]
        like = {
            name.replace(block, "mtp.layers.0."): w for name, w in weights.items() if name.startswith(block)
        }
        like |= {
            f"mtp.{n}.weight": torch.zeros(width)
            for n in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        }
        like["mtp.fc.weight"] = torch.zeros(width, 2 * width)
        weights |= {name: _random_like(name, weight) for name, weight in like.items()}
    return model.config.to_json_string(use_diff=False), {name: w.bfloat16() for name, w in weights.items()}


def released(kind):
    """The config, and the weights under the released checkpoints' names. Both are the caller's to change."""
    config, weights = _released(kind)
    return json.loads(config), dict(weights)


def save(folder, config, weights, files=()):
    """`files` adds files or, with None, leaves them out."""
    tokenizer = json.loads(TOKENIZER.read_text(encoding="utf-8"))
    tokenizer["added_tokens"] = [token for token in tokenizer["added_tokens"] if token["id"] <= LAST_TOKEN]
    if config["model_type"].startswith("qwen3_5"):
        tokenizer["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = PRETOKENIZE_REGEX
    usual = {
        "config.json": config,
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": ROLES,
        "generation_config.json": {"eos_token_id": [END_OF_TURN, END_OF_TEXT]},
        "preprocessor_config.json": PROCESSOR,
        "chat_template.jinja": TEMPLATE,
    }
    folder.mkdir(parents=True)
    for name, content in (usual | dict(files)).items():
        if content is not None:
            (folder / name).write_text(
                content if isinstance(content, str) else json.dumps(content), encoding="utf-8"
            )
    save_file(
        {name: weight.contiguous().clone() for name, weight in weights.items()}, folder / "model.safetensors"
    )
    return folder

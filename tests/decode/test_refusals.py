"""Codes are never taken for weights: what is unknown, ambiguous or contradicted is refused by name."""

import numpy as np
import pytest
from decode import overlays
from decode.overlays import BLOCK, NARROW, SQUARE, text_tensor

from molmo_gguf import InputError, convert


def setting(**values):
    return lambda source: source.settings.update(values)


def weights(**values):
    return lambda source: source.settings["config_groups"]["group_0"]["weights"].update(values)


def without(suffix):
    return lambda source: source.arrays.pop(next(name for name in source.arrays if name.endswith(suffix)))


def entry(name, change):
    return lambda source: source.arrays.update({name: change(source.arrays.get(name))})


def no_config(source):
    source.config.pop("quantization_config")
    source.config.pop("quantization", None)


def manifest(source):
    return source.files["convrot_config.json"]


def both(*edits):
    return lambda source: [edit(source) for edit in edits]


ROTATION = {"config_groups": {"u": {"apply": [{"location": "input"}]}}}
REFUSED = [
    ("gptq3", setting(quant_method="hqq"), '`quantization_config.quant_method` is "hqq"'),
    ("gptq3", no_config, "GPTQ or AWQ"),
    ("gptq3", setting(quant_method="awq"), "do not fit"),
    ("gptq3", setting(bits=4), "do not fit the `bits`"),
    ("gptq3", setting(group_size=64), "do not fit the `bits`"),
    ("gptq3", setting(checkpoint_format="marlin"), "marlin"),
    ("gptq3", setting(is_marlin_format=True), "Marlin"),
    ("gptq3", setting(desc_act=True), "g_idx is missing"),
    ("gptq3", without(".qzeros"), "qzeros is missing"),
    ("gptq4", setting(checkpoint_format="gptq_v2"), "is in the gptq form"),
    ("gptq4-act-order", entry(SQUARE + ".g_idx", lambda old: old + 1), "groups outside"),
    ("gptq3", entry(NARROW + ".weight", lambda _: np.ones((128, 96), np.float32)), "both store"),
    ("awq", setting(version="gemv"), "gemv"),
    ("awq", setting(quant_method="gptq"), "do not fit"),
    ("mlx-mixed", no_config, "packed as MLX packs"),
    ("mlx-mixed", setting(mode="mxfp4"), "mxfp4"),
    ("mlx-mixed", setting(bits=8), "its scheme needs"),
    ("mlx-mixed", without(".biases"), "biases is missing"),
    ("mlx-mixed", without(".scales"), "these are codes"),
    ("fp8-channel", without(".weight_scale"), "weight_scale is missing"),
    ("fp8-channel", both(no_config, without(".weight_scale")), "weight_scale is missing"),
    ("fp8-tensor", without(".weight_scale"), "weight_scale is missing"),
    ("fp8-tensor", entry(NARROW + ".weight", lambda old: old.astype(np.float16)), "belong to no quantized"),
    ("fp8-tensor", entry(NARROW + ".weight", lambda old: old.view(np.uint8)), "these are codes"),
    ("fp8-tensor", entry(NARROW + ".weight", lambda old: np.full_like(old, np.nan)), "ff_out.weight.*NaN"),
    ("fp8-tensor", setting(quant_method="modelopt", quant_algo="NVFP4"), "NVFP4"),
    ("fp8-block", no_config, "no block size"),
    ("fp8-block", weights(block_structure=[128, 128]), "no block size"),
    ("fp8-tensor-transformers", without("gate_proj.weight_scale"), "gate_proj.weight_scale is missing"),
    ("int8-channel", no_config, "these are codes"),  # they may be rotated
    ("int8-asymmetric", without(".weight_zero_point"), "weight_zero_point is missing"),
    ("packed4", setting(format="nvfp4-pack-quantized"), "nvfp4-pack-quantized"),
    ("packed4", setting(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
    ("packed4", setting(transform_config=ROTATION), "rotates activations"),
    ("packed4", weights(num_bits=8), "fits no `num_bits`"),
    ("packed4", weights(group_size=128), "no block size"),
    ("packed4", weights(symmetric=False), "weight_zero_point is missing"),
    ("packed3-asymmetric", weights(symmetric=True), "symmetric"),
    ("fp4", without("__fp4"), "these are codes"),
    ("nf4-as-bf16", without("__nf4"), "absmax"),
    ("nf4-as-bf16", without(".nested_absmax"), "nested_absmax is missing"),
    ("fp4", entry(NARROW + ".weight", lambda old: old[1:]), "recorded shape needs"),
    ("fp4", entry(NARROW + ".weight.quant_state.bitsandbytes__fp4", lambda old: old[:9]), "not valid JSON"),
    ("bnb-int8", entry(NARROW + ".weight_format", lambda old: old + 2), "tiled for a GPU"),
    ("convrot", lambda source: source.files.clear(), "without its convrot_config.json"),
    ("convrot", lambda source: manifest(source).update(format="molmo2-convrot-int4-v1"), "int4-v1"),
    ("convrot", lambda source: manifest(source)["modules"].pop(NARROW), "how .*ff_out were rotated"),
    ("convrot", lambda source: manifest(source)["modules"][NARROW].update(block=32), "power of 4"),
    ("convrot", lambda source: manifest(source)["modules"][NARROW].update(block=64), "divides its 96"),
    ("convrot", lambda source: manifest(source)["modules"][NARROW].update(in_features=64), "scheme needs"),
    ("convrot", lambda source: manifest(source)["modules"][NARROW].update(bias=True), "contradict"),
    ("comfy-mixed", entry(SQUARE + ".comfy_quant", lambda _: text_tensor({"format": "nvfp4"})), "nvfp4"),
    ("comfy-mixed", without("ff_out.comfy_quant"), "these are codes"),
    ("fp4", entry(BLOCK + "x.lora_A.default.weight", lambda _: np.ones(2)), "unmerged adapter"),
    ("fp4", entry(BLOCK + "table", lambda _: np.ones(2, np.int32)), r"table \(I32\)"),
]


@pytest.mark.parametrize(("name", "edit", "message"), REFUSED, ids=[f"{r[0]}: {r[2]}" for r in REFUSED])
def test_refused(name, edit, message, tmp_path):
    source = overlays.quantized(name)
    if "quantization" in source.config:
        source.config["quantization"] = source.settings
    edit(source)
    with pytest.raises(InputError, match=message) as refusal:
        convert(source.write(tmp_path / "src"), tmp_path / "out.gguf")
    assert str(tmp_path / "src") in str(refusal.value)
    assert not list(tmp_path.glob("*.gguf"))

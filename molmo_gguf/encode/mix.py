"""Which type each tensor gets: the choices of llama.cpp's converter and of `llama-quantize`."""

import re
from collections.abc import Iterable, Mapping
from math import prod
from typing import Any

from gguf import GGML_QUANT_SIZES, LlamaFileType
from gguf import GGMLQuantizationType as Type

Shapes = Mapping[str, tuple[int, ...]]

FILE_TYPES = {"f32": LlamaFileType.ALL_F32} | {
    name: LlamaFileType[f"MOSTLY_{name.upper()}"]
    for name in "f16 bf16 q8_0 q4_0 q4_1 q5_0 q5_1 q4_k_s q4_k_m q5_k_s q5_k_m q6_k".split()  # noqa: SIM905
}
"""The output types that are written directly."""

ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}
"""Short names that `llama-quantize` also takes."""

QUANTIZE_TYPES = dict.fromkeys(
    ("q1_0", "q2_0", "tq1_0", "tq2_0", "mxfp4_moe", "q2_k", "q3_k_s", "q3_k_m", "q3_k_l"), False
)
"""The types that are left to `llama-quantize`, and whether it refuses them without an importance matrix."""
QUANTIZE_TYPES |= dict.fromkeys(("iq3_s", "iq3_m", "iq4_nl", "iq4_xs"), False)
QUANTIZE_TYPES |= dict.fromkeys(
    ("q2_k_s", "iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "iq3_xxs", "iq3_xs"), True
)

_CONVERTER_TYPES = ("f32", "f16", "bf16", "q8_0")
_ALWAYS_F32 = re.compile(r"(_norm|\.ffn_gate_inp|\.ssm_conv1d|(^|\.)position_embd)\.weight$")
_VALUES = re.compile(r"attn_(v|qkv)\.weight")
_SMALLER_BLOCKS = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}


def choose_types(outtype: str, shapes: Shapes, metadata: Mapping[str, Any], imatrix: bool) -> dict[str, Type]:
    """The type of every tensor of a text model, given all of them in PyTorch's axis order."""
    if outtype in _CONVERTER_TYPES:
        return {name: _converted(outtype, name, shape) for name, shape in shapes.items()}
    types = choose_types("f16", shapes, metadata, imatrix)
    promoted = _promotions(outtype, shapes, metadata, imatrix)
    for name, shape in shapes.items():
        if types[name] != Type.F32 and prod(shape[:-1]) > 1:
            types[name] = _fitting(promoted.get(name, _base_type(outtype)), shape[-1])
    return types


def choose_mmproj_types(outtype: str, shapes: Shapes) -> dict[str, Type]:
    """The same for an mmproj, whose convolution kernel ggml takes only as F16 or F32."""
    kernel = Type.F16 if outtype == "f16" else Type.F32
    return {
        name: kernel if ".patch_embd.weight" in name else _converted(outtype, name, shape)
        for name, shape in shapes.items()
    }


def _base_type(outtype: str) -> Type:
    return Type[re.sub("_[sm]$", "", outtype).upper()]


def _converted(outtype: str, name: str, shape: tuple[int, ...]) -> Type:
    if len(shape) < 2 or not name.endswith(".weight") or _ALWAYS_F32.search(name):
        return Type.F32
    return _fitting(_base_type(outtype), shape[-1])


def _divides(qtype: Type, n_cols: int) -> bool:
    return n_cols % GGML_QUANT_SIZES[qtype][0] == 0


def _fitting(qtype: Type, n_cols: int) -> Type:
    """`qtype`, or what llama.cpp falls back to when its blocks do not divide a row."""
    return next(t for t in (qtype, _SMALLER_BLOCKS.get(qtype, qtype), Type.F16) if _divides(t, n_cols))


def _promotions(outtype: str, shapes: Shapes, metadata: Mapping[str, Any], imatrix: bool) -> dict[str, Type]:
    """The tensors that may get more bits than the rest."""
    arch = metadata["general.architecture"]
    n_layers = metadata[f"{arch}.block_count"]
    values = _by_layer(name for name in shapes if _VALUES.search(name))
    downs = _by_layer(name for name in shapes if "ffn_down" in name)
    types = {name: _value_type(outtype, i, len(values)) for i, name in enumerate(values)}
    if arch == "qwen2" and n_layers == 80:  # how llama.cpp recognises a 70B model
        types |= {name: Type.Q5_K for name in values if types[name] == Type.Q4_K}
    types |= {name: _down_type(outtype, _layer(name), n_layers, imatrix) for name in downs}
    if metadata.get(f"{arch}.expert_count") == 8:  # rules made for Mixtral, which any 8-expert model gets
        types |= {name: Type.Q8_0 for name in shapes if name in values or "attn_k.weight" in name}
        if outtype.startswith("q4_k"):
            types |= {name: Type.Q5_K for name in shapes if "attn_output.weight" in name}
    head = "output.weight" if "output.weight" in shapes else "token_embd.weight"
    if head in shapes:
        types[head] = Type.Q6_K if _divides(_base_type(outtype), shapes[head][-1]) else Type.Q8_0
    return types


def _layer(name: str) -> int:
    return int(name.split(".")[1])


def _by_layer(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (_layer(name), name))


def _sensitive(index: int, count: int) -> bool:
    """The first and last eighth of the layers, and every third one between."""
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2


def _value_type(outtype: str, index: int, count: int) -> Type:
    if outtype.endswith("_k_m") and _sensitive(index, count):
        return Type.Q6_K
    return Type.Q5_K if outtype == "q4_k_s" and index < 4 else _base_type(outtype)


def _down_type(outtype: str, layer: int, n_layers: int, imatrix: bool) -> Type:
    if outtype.endswith("_k_m") and _sensitive(layer, n_layers):
        return Type.Q6_K
    early = {"q4_k_s": Type.Q5_K} | ({"q4_0": Type.Q4_1, "q5_0": Type.Q5_1} if imatrix else {})
    return early[outtype] if outtype in early and layer < n_layers // 8 else _base_type(outtype)

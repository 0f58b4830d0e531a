"""ComfyUI's tags, which name each layer's format in a tensor beside it or in the file's metadata."""

from typing import Any

from molmo_gguf.decode import convrot, fp8, int8
from molmo_gguf.decode.ledger import INSTEAD, Ledger, Module, state_bytes
from molmo_gguf.errors import InputError
from molmo_gguf.source.config import Config
from molmo_gguf.source.jsonio import parse_json
from molmo_gguf.source.stored import FLOATS

_TAG, _METADATA = ".comfy_quant", "_quantization_metadata"
_FP8_FORMATS = ("float8_e4m3fn", "float8_e5m2")


def _object(data: bytes, label: str) -> Config:
    document: Any = parse_json(data, label)
    if not isinstance(document, dict):
        raise InputError(f"{label} must be a JSON object. The file is damaged.")
    return Config(document, label)


def _claim_layer(module: Module, tag: Config) -> None:
    kind = tag.get("format")
    params = Config({**tag.section("params").values, **tag.values}, tag.file)
    if kind in _FP8_FORMATS and not params.flag("convrot", False):
        fp8.claim_scaled(module)
    elif kind != "int8_tensorwise":
        raise tag.error("format", f"which is not supported for {module.name}. {INSTEAD}")
    elif params.flag("convrot", False):
        codes, scale = module.take_matrix(".weight", {"I8"}), module.take(".weight_scale", FLOATS)
        block = params.integer("convrot_groupsize", 256)
        module.provide(convrot.Rotated(module, codes, scale, block), convrot.SCHEME)
    else:
        module.provide(int8.take_scaled(module), "ComfyUI INT8")


def claim(ledger: Ledger) -> None:
    for module in ledger.modules(_TAG):
        stored = module.take(_TAG)
        _claim_layer(module, _object(state_bytes(stored), f"{stored.blob.label}: {stored.name}"))
    if text := ledger.checkpoint.metadata.get(_METADATA):
        layers = _object(text.encode(errors="replace"), f"{ledger.label}: {_METADATA}").section("layers")
        for name in layers.values:
            if f"{name}.weight" not in ledger.tensors:
                _claim_layer(Module(ledger, name), layers.section(name))

"""Writing a stand-in checkpoint, fast and in little memory."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any, Literal

import numpy as np

from molmo_gguf.source.stored import DTYPES

Shapes = dict[str, tuple[int, ...]]
Fill = Literal["random", "sparse", "header"]

_POOL = 1 << 22
_SHARD_BYTES = 5 * 10**9
_SPREAD, _CODE_SPREAD = 0.02, 20  # standard deviations of weights, and of one-byte codes


@dataclass
class Standin:
    config: dict[str, Any]
    shapes: Shapes
    files: dict[str, Any] = field(default_factory=dict)  # other JSON files, by name
    dtypes: dict[str, str] = field(default_factory=dict)  # of the tensors that differ from the rest


def _shards(shapes: Shapes, itemsize: int) -> list[Shapes]:
    shards: list[Shapes] = [{}]
    used = 0
    for name, shape in shapes.items():
        if used and used + prod(shape) * itemsize > _SHARD_BYTES:
            shards.append({})
            used = 0
        shards[-1][name] = shape
        used += prod(shape) * itemsize
    return shards


def _header(shapes: Shapes, dtypes: dict[str, str]) -> tuple[bytes, int]:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + prod(shape) * DTYPES[dtypes[name]].itemsize
        entries[name] = {"dtype": dtypes[name], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, end


def _values(name: str, shape: tuple[int, ...], pool: Any, rng: np.random.Generator) -> Iterator[Any]:
    """Runs from random places in one pool: drawing billions of normal values would take minutes."""
    left = prod(shape)
    if len(shape) == 1 and name.endswith(".weight"):  # a norm's gain
        yield (1 + 0.02 * rng.standard_normal(left)).astype(pool.dtype)
        return
    if name.endswith((".weight_scale", ".scales")):
        yield (_SPREAD / _CODE_SPREAD * (1 + rng.random(left))).astype(pool.dtype)
        return
    while left:
        start, count = rng.integers(_POOL), min(left, _POOL)
        yield pool[start : start + count]
        left -= count


def write(standin: Standin, folder: Path, dtype: str = "BF16", fill: Fill = "random", seed: int = 0) -> Path:
    """`sparse` leaves the weights as holes in the files, and `header` leaves them out."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    normal = rng.standard_normal(2 * _POOL * (fill == "random"), np.float32)
    dtypes = dict.fromkeys(standin.shapes, dtype) | standin.dtypes
    pools = {
        kind: (normal * (_CODE_SPREAD if DTYPES[kind].itemsize == 1 else _SPREAD)).astype(DTYPES[kind])
        for kind in set(dtypes.values())
    }
    shards = _shards(standin.shapes, DTYPES[dtype].itemsize)
    weight_map: dict[str, str] = {}
    for number, shapes in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        weight_map |= dict.fromkeys(shapes, name)
        header, size = _header(shapes, dtypes)
        with (folder / name).open("wb") as file:
            file.write(header)
            if fill == "sparse":
                file.truncate(len(header) + size)
            for tensor, shape in shapes.items() if fill == "random" else ():
                file.writelines(
                    run.view(np.uint8) for run in _values(tensor, shape, pools[dtypes[tensor]], rng)
                )
    index = {"metadata": {}, "weight_map": weight_map}
    for name, content in {
        "config.json": standin.config,
        "model.safetensors.index.json": index,
        **standin.files,
    }.items():
        (folder / name).write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
    return folder

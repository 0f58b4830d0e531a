"""Rows of floats to the bytes of a GGUF type, and back. Every function may be called from several threads."""

import logging
from typing import Any, Protocol

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from molmo_gguf.arithmetic import ceil_div
from molmo_gguf.encode import compiled, plain
from molmo_gguf.encode.recipes import LIMITS, Bytes, Floats, Search, plan_search


class BadValues(ValueError):
    """Values that the output type cannot hold. The text follows the tensor's name, which the caller adds."""


class Kernels(Protocol):
    """What `compiled` and `plain` both provide. They trust the sizes, which are checked here."""

    def encode(self, rows: NDArray[Any], qtype: Type, search: Search) -> Bytes | None: ...
    def decode(self, blocks: Bytes, qtype: Type) -> Floats: ...
    def block_errors(self, rows: NDArray[Any], blocks: Bytes, qtype: Type) -> Floats: ...
    def unrotate(self, codes: NDArray[np.int8], scales: Floats, block: int) -> Floats: ...
    def scaled_lookup(self, codes: Bytes, table: Floats, scales: Floats, group: int) -> Floats: ...


def encode(rows: NDArray[Any], qtype: Type, importance: Floats | None = None) -> Bytes:
    """A float32, float16 or bfloat16 matrix as flat bytes; a view of it, if it already has that type."""
    n_cols = rows.shape[1]
    _require(n_cols % GGML_QUANT_SIZES[qtype][0] == 0, f"rows of {n_cols} are not whole {qtype.name} blocks")
    _require(importance is None or importance.shape == (n_cols,), "each column needs one importance")
    if rows.size == 0:
        return np.empty(0, np.uint8)
    blocks = _kernels(qtype).encode(np.ascontiguousarray(rows), qtype, plan_search(qtype, n_cols, importance))
    if blocks is None:
        raise BadValues(_complaint(rows.astype(np.float32), qtype))
    return blocks


def dequantize(blocks: Bytes, qtype: Type, n_cols: int) -> Floats:
    """The rows that bytes of any GGUF type stand for."""
    return _kernels(qtype).decode(_flat_bytes(blocks), qtype).reshape(-1, n_cols)


def block_errors(rows: NDArray[Any], blocks: Bytes, qtype: Type) -> Floats:
    """[4, blocks]: the sum of squares and the peak of `blocks - rows`, then the same of `rows`.

    A block of a float type is one row. A NaN or an infinity shows in the first sum.
    """
    block, size = GGML_QUANT_SIZES[qtype]
    _require(rows.size * size == blocks.nbytes * block, f"these are not the rows as {qtype.name}")
    kernels: Kernels = plain if block == 1 else _kernels(qtype)
    return kernels.block_errors(np.ascontiguousarray(rows), _flat_bytes(blocks), qtype)


def unrotate(codes: NDArray[np.int8], scales: Floats, block: int) -> Floats:
    """Each run of `block` codes times the orthonormal regular Hadamard matrix, and its row's scale."""
    _require(
        block.bit_count() == 1 and block % 3 == 1 and codes.shape[1] % block == 0, "runs must be a power of 4"
    )
    _require(scales.shape == (len(codes),) and codes.dtype == np.int8, "each row of int8 needs one scale")
    kernels: Kernels = plain if block < 16 else _kernels(Type.F32)
    return kernels.unrotate(
        np.ascontiguousarray(codes), scales.astype(np.float32) / np.float32(block**0.5), block
    )


def scaled_lookup(codes: Bytes, table: Floats, scales: Floats, group: int) -> Floats:
    """`table[codes]` times a scale for each `group` columns of each row: how FP8 and its like decode."""
    _require(table.shape == (256,) and codes.dtype == np.uint8, "the table needs one value for each byte")
    _require(scales.shape == (len(codes), ceil_div(codes.shape[1], group)), "each group needs one scale")
    table, scales = np.ascontiguousarray(table, np.float32), np.ascontiguousarray(scales, np.float32)
    return _kernels(Type.F32).scaled_lookup(np.ascontiguousarray(codes), table, scales, group)


def warn_if_slow() -> None:
    if reason := compiled.why_unavailable():
        logging.getLogger(__name__).warning(
            "This will be slow, though the output is the same: the compiled kernels are not in use (%s).",
            reason,
        )


def _kernels(qtype: Type) -> Kernels:
    return plain if qtype not in LIMITS or compiled.why_unavailable() else compiled


def _flat_bytes(blocks: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(blocks).reshape(-1).view(np.uint8)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _complaint(values: Floats, qtype: Type) -> str:
    if np.isnan(values).any():
        return "contains NaN"
    if np.isinf(values).any():
        return "contains infinity"
    return f"holds {values.flat[np.abs(values).argmax()]:g}, which overflows {qtype.name}"

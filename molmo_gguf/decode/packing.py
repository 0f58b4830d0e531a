"""Reading stored matrices by rows, and codes out of their words."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from molmo_gguf.arithmetic import ceil_div
from molmo_gguf.source.stored import Stored
from molmo_gguf.tensors import Array

Rows = Callable[[int, int], Array]
"""Gives rows `start` to `stop` of some matrix."""


def rows_of(stored: Stored, width: int | None = None) -> Rows:
    n_cols = width or stored.shape[-1]
    return lambda start, stop: stored.read(start * n_cols, stop * n_cols).reshape(stop - start, n_cols)


def piece(stored: Stored, start: int, stop: int) -> Stored:
    """Entries `start` to `stop` of the first axis, as if they were stored on their own."""
    offset = stored.offset + start * (stored.nbytes // stored.shape[0])
    return replace(stored, shape=(stop - start, *stored.shape[1:]), offset=offset)


def unpack(words: Array, bits: int, count: int) -> Array:
    """The first `count` codes of each row, which is one stream of bits with the lowest first."""
    raw = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return raw[:, :count]
    # Spreading a byte over a wider integer unpacks without a strided write, which is several times slower.
    if bits == 4:
        wide = raw.astype("<u2")
        wide |= wide << 4
        wide &= 0x0F0F
    elif bits == 2:
        wide = raw.astype("<u4")
        wide |= wide << 12
        wide |= wide << 6
        wide &= 0x03030303
    else:
        wide = _spread_octets(raw, bits)
    return wide.view(np.uint8)[:, :count]


def unpack_down(words: Rows, n_words: int, bits: int, start: int, stop: int) -> Array:
    """Rows `start` to `stop` of codes, where one stream of `n_words` words runs down each column."""
    first, last = start // 32, ceil_div(stop, 32)  # every 32 codes end on a word's edge
    held = words(first * bits, min(last * bits, n_words)).T
    codes: Array = unpack(held, bits, stop - first * 32)[:, start % 32 :].T
    return codes


def _spread_octets(raw: Array, bits: int) -> Array:
    """Eight codes fill `bits` bytes; give each code a byte of one 64-bit word."""
    octets = ceil_div(raw.shape[1], bits)
    padded = np.zeros((len(raw), octets * bits + 8), np.uint8)
    padded[:, : raw.shape[1]] = raw
    words: Array = np.ndarray((len(raw), octets), "<u8", padded, strides=(padded.shape[1], bits))
    for codes, repeat in ((4, 1), (2, 1 | 1 << 32), (1, 0x0001000100010001)):
        mask = np.uint64(((1 << codes * bits) - 1) * repeat)
        words = words & mask | (words >> np.uint64(codes * bits) & mask) << np.uint64(8 * codes)
    return words

"""What 2-bit codes mean, where only the codes themselves and the user can say.

The standard packing, which the GGUF holds, is four two's complement codes to a byte, lowest bits first.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from molmo_gguf.decode.packing import unpack
from molmo_gguf.errors import InputError
from molmo_gguf.source.stored import Stored
from molmo_gguf.tensors import BLOCK_VALUES, Array

ORDERS = {"lsb": "lowest", "msb": "highest"}
MAPPINGS: dict[str, tuple[int | None, ...]] = {
    "offset1": (-1, 0, 1, None),  # 2 would exceed the manifest's `qmax`
    "offset2": (-2, -1, 0, 1),
    "twos": (0, 1, -2, -1),
    "signbit": (0, 1, 0, -1),
    "mod3": (0, 1, -1, None),
}
_USUAL = ("offset1", "offset2", "twos")
_CODES = unpack(np.arange(256, dtype=np.uint8)[:, None], 2, 4)
_SHIFTS = np.arange(4) * 2


@dataclass(frozen=True)
class Packing:
    order: str
    mapping: str
    notes: list[str]

    def standardise(self, words: Array) -> Array:
        values = np.array([value or 0 for value in MAPPINGS[self.mapping]])[_CODES]
        if self.order == "msb":
            values, words = values[:, ::-1], words.byteswap()
        table = ((values & 3) << _SHIFTS).sum(axis=1).astype(np.uint8)
        standard: Array = table[words.view(np.uint8)]
        return standard


def dequantize(codes: Array, scales: Array, n_cols: int) -> Array:
    """Float32 [rows, n_cols] from rows of codes in the standard packing and their scales [rows, groups]."""
    values = np.array(MAPPINGS["twos"], np.float32)[_CODES].take(codes.view(np.uint8), axis=0)
    scaled = values.reshape(*scales.shape, -1) * scales[:, :, None]
    return np.ascontiguousarray(scaled.reshape(len(codes), -1)[:, :n_cols])


def _count_codes(packed: Sequence[Stored]) -> list[int]:
    of_bytes = np.zeros(256, np.int64)
    for stored in packed:
        for start in range(0, stored.size, BLOCK_VALUES):
            raw = stored.read(start, min(start + BLOCK_VALUES, stored.size)).view(np.uint8)
            of_bytes += np.bincount(raw, minlength=256)
    return [int(np.equal(_CODES, code).sum(axis=1) @ of_bytes) for code in range(4)]


def _tally(mapping: str, counts: list[int]) -> dict[int | None, int]:
    tally = dict.fromkeys((None, -2, -1, 0, 1), 0)
    for value, count in zip(MAPPINGS[mapping], counts, strict=True):
        tally[value] += count
    return tally


def _infer(counts: list[int]) -> tuple[str | None, str]:
    """The usual mapping that the counts point to, and why."""
    tallies = {mapping: _tally(mapping, counts) for mapping in _USUAL}
    ternary = [mapping for mapping, tally in tallies.items() if not tally[None] and not tally[-2]]
    if len(ternary) > 1:
        return ternary[0], "assumed, because too few different codes occur to tell"
    if ternary:
        tally = tallies[ternary[0]]
        balanced = max(tally[-1], tally[1]) <= 1.2 * min(tally[-1], tally[1]) + 100
        return ternary[0] if balanced else None, f"inferred, because code {counts.index(0)} never occurs"
    # Weights centre on zero, so of the two codes that may mean 0 and -2, 0 is the far commoner one.
    likely = [mapping for mapping, tally in tallies.items() if not tally[None] and tally[0] > 2 * tally[-2]]
    return likely[0] if likely else None, "inferred, because 0 must be far commoner than -2"


def _contradicted(mapping: str, inferred: str | None, counts: list[int]) -> bool:
    if not any(counts[1:]):  # a stand-in of zeros, for a dry run
        return False
    tally = _tally(mapping, counts)
    gap = tally[-2] and not all(tally[value] for value in (-1, 0, 1))
    return bool(tally[None] or gap or (inferred and tally[-2] > _tally(inferred, counts)[-2]))


def _parse(stated: str | None) -> tuple[str | None, str | None]:
    words = [word.strip() for word in stated.lower().split(",")] if stated else []
    orders, mappings = [w for w in words if w in ORDERS], [w for w in words if w in MAPPINGS]
    if len(orders) > 1 or len(mappings) > 1 or len(orders) + len(mappings) != len(words):
        raise InputError(
            f"--packing {stated}: give an order ({', '.join(ORDERS)}), a mapping ({', '.join(MAPPINGS)}), "
            "or both with a comma between."
        )
    return next(iter(orders), None), next(iter(mappings), None)


def settle(packed: Sequence[Stored], stated: str | None, label: str) -> Packing:
    """Reads all the codes once: a single code can contradict a mapping."""
    order, mapping = _parse(stated)
    counts = _count_codes(packed)
    seen = "codes 0 to 3 occur " + ", ".join(f"{count:,}" for count in counts) + " times"
    inferred, why = _infer(counts)
    if mapping:
        if _contradicted(mapping, inferred, counts):
            hint = f"; they point to {inferred}" if inferred else ""
            raise InputError(f"{label}: the weights contradict --packing {mapping}: {seen}{hint}.")
        why = "as stated"
    elif not (mapping := inferred):
        raise InputError(
            f"{label}: the manifest does not say what the 2-bit codes mean, nor do the weights ({seen}). "
            f"State it with --packing {'|'.join(MAPPINGS)}."
        )
    values = ", ".join("unused" if value is None else str(value) for value in MAPPINGS[mapping])
    how = "as stated" if order else "assumed, because no file can show it; if not, pass --packing msb"
    order = order or "lsb"
    notes = [
        f"Codes 0 to 3 mean {values} times their group's scale ({mapping}): {why}.",
        "Assumed: codes and scales run row by row, with no zero point.",
        f"The first code of each packed word is in its {ORDERS[order]} bits ({order}): {how}.",
    ]
    return Packing(order, mapping, notes)

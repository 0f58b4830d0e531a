"""Scales that cover a whole matrix, a row, or a block of rows and columns."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod

import numpy as np

from molmo_gguf.arithmetic import ceil_div
from molmo_gguf.decode.ledger import refusal
from molmo_gguf.decode.packing import Rows, rows_of
from molmo_gguf.source.stored import DTYPES, FLOATS, Stored
from molmo_gguf.tensors import Array, Shape

SCALE_TYPES = FLOATS | {"U8", "F8_E8M0"}
Block = tuple[int, int]


@dataclass(frozen=True)
class Tiling:
    height: int
    width: int
    across: int  # tiles in a row of them

    def rows(self, stored: Stored) -> Rows:
        """For each row of the weight, the values that `stored` has for the tiles that it crosses."""
        read = rows_of(stored, self.across)

        def rows(start: int, stop: int) -> Array:
            first = start // self.height
            tiles = read(first, ceil_div(stop, self.height))
            if stored.dtype in ("U8", "F8_E8M0"):  # powers of two
                tiles = tiles.view(DTYPES["F8_E8M0"]).astype(np.float32)
            return tiles if self.height == 1 else tiles[np.arange(start, stop) // self.height - first]

        return rows


def find_tiling(shape: Shape, scale: Stored, declared: Iterable[Block]) -> Tiling:
    """Edge blocks are partial, so shapes cannot give a block's size: it must be one of those `declared`."""
    n_rows, n_cols = prod(shape[:-1]), shape[-1] if shape else 1
    if scale.size == 1:
        return Tiling(n_rows, n_cols, 1)
    if len(shape) > 1 and scale.size == scale.shape[0] == shape[0]:
        return Tiling(n_rows // shape[0], n_cols, 1)
    if len(shape) == 2 and len(scale.shape) == 4 and scale.shape[1::2] == (1, 1):  # ModelOpt's whole blocks
        down, across = scale.shape[::2]
        if n_rows % down == n_cols % across == 0:
            return Tiling(n_rows // down, n_cols // across, across)
    fitting = {
        Tiling(min(height, n_rows), min(width, n_cols), scale.shape[-1])
        for height, width in declared
        if len(shape) == 2 and scale.shape == (ceil_div(n_rows, height), ceil_div(n_cols, width))
    }
    if len(fitting) != 1:
        raise refusal(
            scale,
            f"has shape {list(scale.shape)}, which for a weight of {list(shape)} is neither one scale nor "
            f"one per row, and fits {'more than one' if fitting else 'no'} block size in the config",
        )
    return fitting.pop()

"""Reading columns of matrices whose storage is transposed, as GPTQ's and AWQ's is."""

import threading
from collections import OrderedDict

import numpy as np

from molmo_gguf.source.stored import DTYPES, Stored
from molmo_gguf.tensors import Array

PANEL_BYTES = 72 << 20
"""Holds any 4-bit layer of an 8B model whole, so that each costs one read, or one request to a hub."""
CACHE_BYTES = 160 << 20


def _read_panel(stored: Stored, start: int, stop: int) -> Array:
    height, width = stored.shape
    if stop - start == width:
        return stored.array()
    panel = np.empty((height, stop - start), DTYPES[stored.dtype])
    for row in range(height):
        offset = stored.offset + (row * width + start) * panel.itemsize
        stored.blob.read_into(offset, panel[row].view(np.uint8).data)
    return panel


class Columns:
    """Keeps the wide panels of columns that were read last, since a few columns lie all over a matrix."""

    def __init__(self) -> None:
        self._panels: OrderedDict[tuple[Stored, int], Array] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def _panel(self, stored: Stored, start: int, stop: int) -> Array:
        key = stored, start
        if key not in self._panels:
            needed = stored.nbytes // stored.shape[1] * (stop - start)
            while self._panels and self._bytes + needed > CACHE_BYTES:
                self._bytes -= self._panels.popitem(last=False)[1].nbytes
            self._panels[key] = _read_panel(stored, start, stop)
            self._bytes += needed
        self._panels.move_to_end(key)
        return self._panels[key]

    def read(self, stored: Stored, start: int, stop: int) -> Array:
        """Columns `start` to `stop`, as the rows of a new array."""
        height, width = stored.shape
        step = max(1, PANEL_BYTES // (stored.nbytes // width))
        columns = np.empty((height, stop - start), DTYPES[stored.dtype])
        for first in range(start - start % step, stop, step):
            low, high = max(start, first), min(stop, first + step)
            with self._lock:  # held while copying, so that no thread keeps an evicted panel alive
                panel = self._panel(stored, first, min(first + step, width))
                columns[:, low - start : high - start] = panel[:, low - first : high - first]
                del panel
        return np.ascontiguousarray(columns.T)

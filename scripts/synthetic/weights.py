"""Matrices and importance matrices with the shapes of distribution that trouble a quantizer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFWriter
from numpy.typing import NDArray

Array = NDArray[Any]


def matrices(n_rows: int, n_cols: int, seed: int = 0) -> dict[str, Array]:
    rng, shape = np.random.default_rng(seed), (n_rows, n_cols)
    normal = 0.02 * rng.standard_normal(shape)
    kinds = {
        "normal": normal,
        "heavy tails": 0.02 * rng.standard_t(3, shape),
        "uniform": rng.uniform(-1, 1, shape),
        "positive": rng.random(shape),
        "negative": normal - 1,
        "sparse": normal * (rng.random(shape) < 0.1),
        "outliers": normal * np.where(rng.random(shape) < 0.005, 50, 1),
        "uneven columns": normal * rng.lognormal(size=n_cols),
        "tiny": normal * 1e-3,
        "huge": normal * 1e5,
    }
    return {kind: values.astype(np.float32) for kind, values in kinds.items()}


def importances(n_cols: int, seed: int = 0) -> dict[str, Array]:
    rng = np.random.default_rng(seed)
    kinds = {
        "uniform": rng.random(n_cols),
        "skewed": rng.lognormal(size=n_cols),
        "spiked": rng.lognormal(size=n_cols) * np.where(rng.random(n_cols) < 0.02, 1000, 1),
        "half idle": rng.lognormal(size=n_cols) * (rng.random(n_cols) < 0.5),
    }
    return {kind: values.astype(np.float32) for kind, values in kinds.items()}


def finish(writer: GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_imatrix(path: Path, entries: Mapping[str, Array], count: Array | int = 4) -> Path:
    """As llama-imatrix would after `count` tokens. Each entry is [columns] or [experts, columns]."""
    writer = GGUFWriter(path, "imatrix")
    writer.add_array("imatrix.datasets", ["random"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 4)
    for name, means in entries.items():
        counts = np.full((len(np.atleast_2d(means)), 1), count, np.float32)
        writer.add_tensor(f"{name}.in_sum2", (means * counts).astype(np.float32))
        writer.add_tensor(f"{name}.counts", counts)
    finish(writer)
    return path

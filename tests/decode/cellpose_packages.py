"""W2A16 packages in the form of the published manifest. No library writes them, so this stands in for one."""

from math import prod

import numpy as np
from decode.overlays import FIXTURES, Source

FIXTURE = FIXTURES / "cpsam.npz"
CODE_OF = {"offset1": [0, 0, 1, 2], "offset2": [0, 1, 2, 3], "twos": [2, 3, 0, 1], "mod3": [0, 2, 0, 1]}
"""The codes of -2, -1, 0 and 1."""


def floats():
    """The state dict of cellpose's own network at a small size."""
    return {name: values.astype(np.float32) for name, values in np.load(FIXTURE).items()}


def ternary_package(weights, mapping="offset1", order="lsb", word="u1", lowest=-1, reach=0.7):
    """The package, and the weights that it stands for. A scale is `reach` times its group's peak."""
    arrays, dequantized, replacements = dict(weights), dict(weights), []
    for name, weight in weights.items():
        if not name.endswith(".weight") or weight.ndim < 2:
            continue
        module, rows, inner = name.removesuffix(".weight"), len(weight), prod(weight.shape[1:])
        groups = np.pad(weight.reshape(rows, inner), [(0, 0), (0, -inner % 64)]).reshape(rows, -1, 64)
        scales = np.abs(groups).max(axis=2, keepdims=True) * np.float32(reach)
        values = np.clip(np.round(groups / scales), lowest, 1)
        dequantized[name] = (values * scales).reshape(rows, -1)[:, :inner].reshape(weight.shape)
        shifts = np.arange(0, 8 * np.dtype(word).itemsize, 2, dtype=word)[:: 1 if order == "lsb" else -1]
        codes = np.array(CODE_OF[mapping], word)[values.astype(np.int8) + 2].reshape(-1, len(shifts))
        del arrays[name]
        arrays[f"{module}.packed_weight"] = np.bitwise_or.reduce(codes << shifts, axis=1)
        arrays[f"{module}.scale"] = scales[..., 0]
        state = {"bits": 2, "qmax": 1, "group_size": 64, "original_shape": weight.shape, "rows": rows}
        state |= {"inner": inner, "padded_inner": groups[0].size, "n_groups": groups.shape[1]}
        replacements.append({"name": module, "quant_state": state | {"code_count": groups.size}})
    manifest = {"schema_version": 1, "scheme": "W2A16-G64", "replacements": replacements}
    manifest["weights"] = {"file": "model.safetensors", "tensor_count": len(arrays)}
    return Source(arrays, files={"manifest.json": manifest}), dequantized

"""GGUF's simple block types as containers for codes and scales that already exist."""

import numpy as np
from gguf import GGMLQuantizationType as Type

from molmo_gguf.source.stored import DTYPES
from molmo_gguf.tensors import Array

BLOCK = 32
CENTRED = {Type.Q4_0: 8, Type.Q5_0: 16, Type.Q8_0: 128}
"""Types whose value is scale * q, and the n for which they hold -n <= q < n."""
AFFINE = {Type.Q4_1: 4, Type.Q5_1: 5}
"""Types whose value is scale * code + bias, and the bits of their codes."""

_BF16_SAFE = 0x3700, 0x4780  # the bit patterns from 2^-17 up to 65536


def survives_f16(values: Array) -> bool:
    if values.dtype == DTYPES["BF16"]:  # NumPy's cast to float16 is slow, and a model has 10^8 scales
        magnitude = values.view(np.uint16) & 0x7FFF
        values = values[(magnitude < _BF16_SAFE[0]) | (magnitude >= _BF16_SAFE[1])].astype(np.float32)
    with np.errstate(over="ignore"):
        halves = values.astype(np.float16, copy=False)
    return bool((halves.view(np.uint16) & 0x7C00 != 0x7C00).all()) and (
        halves is values or np.array_equal(halves, values)
    )


def pack(qtype: Type, codes: Array, halves: list[Array]) -> Array:
    """Blocks from bytes `codes` [n, 32], as the type stores them, and its scale and bias, each [n]."""
    # Filling records field by field avoids NumPy's cost per short row, which would be most of the work.
    codes = np.ascontiguousarray(codes).ravel()
    fields = [half.astype("<f2", copy=False) for half in halves]
    if qtype == Type.Q8_0:
        fields.append(codes.view(f"V{BLOCK}"))
    else:
        if qtype in (Type.Q5_0, Type.Q5_1):
            fields.append(np.packbits(codes & 16, bitorder="little").view("<u4"))
            codes = codes & 15
        words = codes.view("<u8")  # eight nibbles at a time
        fields += [words[half::4] | words[half + 2 :: 4] << 4 for half in range(2)]
    records = np.empty(len(halves[0]), [(f"f{index}", field.dtype) for index, field in enumerate(fields)])
    for index, field in enumerate(fields):
        records[f"f{index}"] = field
    return records.view(np.uint8)

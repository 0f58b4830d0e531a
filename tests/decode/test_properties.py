"""The packing arithmetic against its definition, and decoding of damaged checkpoints."""

import copy
from functools import cache

import numpy as np
import pytest
from decode import overlays
from decode.cellpose_packages import floats, ternary_package
from decode.overlays import Source
from hypothesis import given, settings
from hypothesis import strategies as st

from molmo_gguf import InputError
from molmo_gguf.decode import blocks
from molmo_gguf.decode.packing import unpack
from molmo_gguf.source.stored import DTYPES


@given(st.integers(2, 8), st.binary(min_size=2, max_size=60))
def test_unpack_reads_a_stream_of_bits(bits, data):
    rows = np.frombuffer(data, np.uint8)[: len(data) // 2 * 2].reshape(2, -1)
    count = rows.shape[1] * 8 // bits
    numbers = [int.from_bytes(row.tobytes(), "little") for row in rows]
    assert unpack(rows, bits, count).tolist() == [
        [n >> k * bits & 2**bits - 1 for k in range(count)] for n in numbers
    ]


def test_every_bf16_scale_is_judged_by_its_round_trip():
    values = np.arange(1 << 16, dtype=np.uint16).view(DTYPES["BF16"])
    with np.errstate(all="ignore"):
        exact = values.astype(np.float32)
        survives = np.isfinite(exact) & (exact.astype(np.float16) == exact)
    assert blocks.survives_f16(values[survives])
    nearest = ~survives & ~(np.abs(exact) < 2**-26) & ~((np.abs(exact) > 2**18) & np.isfinite(exact))
    assert not any(blocks.survives_f16(value) for value in values[nearest][:, None])


def test_fp8_codes_mean_what_the_standard_says(tmp_path):
    codes = np.arange(127, dtype=np.uint8)
    exponent, mantissa = codes.astype(int) >> 3, codes & 7
    magnitudes = np.where(exponent, (8 + mantissa) * 2.0 ** (exponent - 10), mantissa * 2.0**-9)
    weight = np.stack([codes, codes | 128]).view(DTYPES["F8_E4M3"])
    cast = Source({"m.weight": weight}).decode(tmp_path / "cast")
    assert cast.scheme == "FP8 E4M3 unscaled"
    np.testing.assert_array_equal(cast.tensors["m.weight"].array(), [magnitudes, -magnitudes])
    powers = Source({"m.weight": weight, "m.weight_scale": np.array([[126], [129]], np.uint8)})
    scaled = powers.decode(tmp_path / "scaled").tensors["m.weight"]
    np.testing.assert_array_equal(scaled.array(), [magnitudes / 2, -magnitudes * 4])


def test_old_compressed_tensors_kept_codes_inside_words(tmp_path):
    codes = np.random.default_rng(0).integers(0, 8, (2, 40))
    words = (codes.reshape(2, 4, 10) << np.arange(0, 30, 3)).sum(axis=2).astype(np.int32)
    codes, words = np.tile(codes, 8), np.tile(words, 8)
    arrays = {
        "m.weight_packed": words,
        "m.weight_scale": np.ones((2, 1)),
        "m.weight_shape": np.array([2, 320]),
    }
    config = {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": {"num_bits": 3}}}}
    decoded = Source(arrays, {"quantization_config": config}).decode(tmp_path)
    np.testing.assert_array_equal(decoded.tensors["m.weight"].array(), codes - 4)


@cache
def small(name):
    if name == "w2a16":
        return ternary_package({key: a for key, a in floats().items() if key.startswith("encoder.neck")})[0]
    source = overlays.quantized(name)
    source.arrays, source.golden = overlays.load(overlays.FIXTURES / name, "stored.safetensors"), None
    source.config = {key: value for key, value in source.config.items() if key.startswith(("quant", "text"))}
    for entry in source.files.get("convrot_config.json", {}).get("modules", {}).values():
        del entry["bias"]
    return source


def places(document):
    children = document.items() if isinstance(document, dict) else enumerate(document)
    for key, child in children:
        yield document, key
        if isinstance(child, dict | list):
            yield from places(child)


def damage(source, rng):
    def pick(options):
        return options[rng.randrange(len(options))]

    name = pick(sorted(source.arrays))
    array = source.arrays[name]
    edits = [array.ravel(), array.T, array[None], array.ravel()[1:], array.ravel()[:0], array.ravel()[0]]
    edits += [np.zeros(array.shape, pick(list(DTYPES.values()))), np.zeros((1, 1), array.dtype), None]
    if rng.random() < 0.5 and (found := [*places(source.config), *places(source.files)]):
        parent, key = pick([place for place in found if place[0] is not source.files])
        parent[key] = pick([None, 0, -1, 1, 3, 16, 2**31 - 1, 0.5, "x", True, [], [1], {}, {"a": 1}])
    elif (edit := pick(edits)) is None:
        del source.arrays[name]
    else:
        source.arrays[name] = edit


def survives_damage(name, rng, folder):
    """Either an InputError, or tensors that keep their promises."""
    source = copy.deepcopy(small(name))
    shards = copy.copy(source.files.get("convrot_config.json", {}).get("shards"))
    damage(source, rng)
    if shards:
        source.files["convrot_config.json"]["shards"] = shards
    try:
        for tensor in source.decode(folder).tensors.values():
            if tensor.quantized:
                assert tensor.rows(0, tensor.n_rows).shape == (tensor.n_rows, tensor.n_cols)
            if tensor.exact_type():
                tensor.exact_blocks(0, tensor.n_rows)
    except InputError:
        pass


@settings(max_examples=300)
@given(st.sampled_from([*overlays.QUANTIZED, "w2a16"]), st.randoms(use_true_random=True))
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_damage_gives_a_clear_error_or_nothing(tmp_path_factory, name, rng):
    survives_damage(name, rng, tmp_path_factory.mktemp("damaged"))

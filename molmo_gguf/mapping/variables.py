"""The names that a model lends to its maps."""

import itertools
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from math import prod
from typing import Any

from molmo_gguf.errors import InputError
from molmo_gguf.resources import data_dir
from molmo_gguf.source import limits

Index = Sequence[int] | Mapping[int, int]
"""The values of a placeholder such as {layer}; a mapping gives each its number in the GGUF."""

Variables = Mapping[str, bool | int | str | Index]

PLACEHOLDER = re.compile(r"\{(\w+)\}")


@cache
def load_table(name: str) -> dict[str, Any]:
    return tomllib.loads((data_dir("tensor_maps") / f"{name}.toml").read_text(encoding="utf-8"))


def sizes(expressions: str, variables: Variables) -> tuple[int, ...]:
    """Evaluate a list of sums of products, such as "q + 2*kv, width"."""

    def factor(word: str) -> int:
        value = int(word) if word.isdigit() else variables[word]
        assert isinstance(value, int), f"{word} is not a size"
        return value

    return tuple(
        sum(prod(factor(word.strip()) for word in term.split("*")) for term in expression.split("+"))
        for expression in expressions.split(",")
        if expression.strip()
    )


def holds(condition: str, variables: Variables) -> bool:
    """Whether all of a list of flags, such as "bias, not norm_after", are as it says."""
    words = [clause.split() for clause in condition.split(",") if clause.strip()]
    return all(bool(variables[clause[-1]]) != (clause[0] == "not") for clause in words)


def instances(pattern: str, variables: Variables) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """For each name that a pattern stands for, its placeholders' values in the source and in the GGUF."""
    texts = {name: value for name, value in variables.items() if isinstance(value, str)}
    indices: dict[str, Any] = {n: variables[n] for n in PLACEHOLDER.findall(pattern) if n not in texts}
    if prod(map(len, indices.values())) > limits.TENSORS:
        raise InputError(
            f"config.json asks for more than the limit of {limits.TENSORS:,} tensors: {pattern}."
        )
    for numbers in itertools.product(*indices.values()):
        source = dict(zip(indices, numbers, strict=True))
        target = {n: indices[n][i] if isinstance(indices[n], Mapping) else i for n, i in source.items()}
        yield texts | source, texts | target

"""Other tools' names for a model's tensors, turned back into the released ones that the maps use."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from molmo_gguf.errors import InputError
from molmo_gguf.mapping.maps import stored_as
from molmo_gguf.mapping.transforms import transform
from molmo_gguf.mapping.variables import PLACEHOLDER, Variables, load_table, sizes
from molmo_gguf.tensors import Joined, Tensor

_WRAPPER = re.compile(r"(?<![^.])(?:module|_orig_mod|_\w+_wrapped_module|_forward_module)\.")


def unwrapped(name: str) -> str:
    """A name without the levels that data-parallel, compiling and checkpointing wrappers add."""
    return _WRAPPER.sub("", name)


def unwrap(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Also remove a trainer's own prefix: whatever all names share in front of `model.`."""
    names = [unwrapped(name) for name in tensors]
    shared = os.path.commonprefix(names).split(".")[:-1]  # noqa: RUF071
    prefixes = ("".join(f"{word}." for word in shared[:count]) for count in range(len(shared), 0, -1))
    prefix = next((p for p in prefixes if any(name.startswith(p + "model.") for name in names)), "")
    return _unique(zip((name.removeprefix(prefix) for name in names), tensors.values(), strict=True))


def _unique(pairs: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, tensor in pairs:
        if (other := tensors.setdefault(name, tensor)) is not tensor:
            raise InputError(
                f"{stored_as(name, other)} and {stored_as(name, tensor)} are two names for one tensor. "
                "Keep one copy of the weights."
            )
    return tensors


@dataclass(frozen=True)
class _Rule:
    old: re.Pattern[str]
    new: str
    options: Mapping[str, Any]
    part: int | None = None  # its place in a join


def _pattern(key: str) -> re.Pattern[str]:
    pieces = PLACEHOLDER.split(key)
    body = "".join(rf"(?P<{piece}>\d+)" if i % 2 else re.escape(piece) for i, piece in enumerate(pieces))
    return re.compile(body + r"(?=\.|$)")


class _Spelling:
    def __init__(self, name: str, variables: Variables) -> None:
        table = load_table(f"spellings/{name}")
        self._variables = variables
        self._rules = [
            _Rule(_pattern(old), new, join, part)
            for new, join in table.get("join", {}).items()
            for part, old in enumerate(join["parts"])
        ]
        for old, entry in table.get("rename", {}).items():
            options = entry if isinstance(entry, dict) else {"to": entry}
            self._rules.append(_Rule(_pattern(old), options["to"], options))

    def _match(self, name: str) -> tuple[str, _Rule | None]:
        for rule in self._rules:
            if match := rule.old.match(name):
                return rule.new.format_map(match.groupdict()) + name[match.end() :], rule
        return name, None

    def locate(self, name: str) -> tuple[str, int]:
        name, rule = self._match(name)
        return name, sum(
            sizes(rule.options["rows"], self._variables)[: rule.part]
        ) if rule and rule.part else 0

    def _join(self, name: str, parts: Mapping[int, Tensor], options: Mapping[str, Any]) -> Tensor:
        tensors = [parts[part] for part in sorted(parts)]
        lengths = [tensor.shape[:1] for tensor in tensors]
        fits = len({tensor.shape[1:] for tensor in tensors}) == 1 and all(lengths) and 0 in parts
        rows = sizes(options["rows"], self._variables)
        if not fits or (not options.get("any_cut") and lengths != [(count,) for count in rows]):
            found = ", ".join(f"{stored_as(name, tensor)} is {list(tensor.shape)}" for tensor in tensors)
            raise InputError(
                f"{' and '.join(options['parts'])} must have {list(rows)} rows of one width according to "
                f"config.json, but {found}. A tensor is missing, or the config belongs to other weights."
            )
        return Joined(tensors) if len(tensors) > 1 else tensors[0]

    def respell(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        pairs = []
        parts: dict[str, dict[int, Tensor]] = defaultdict(dict)
        joins = {}
        for old, tensor in tensors.items():
            name, rule = self._match(old)
            if rule is None:
                pairs.append((name, tensor))
            elif rule.part is None:
                [changed] = transform(tensor, rule.options.get("transform", ()), self._variables)
                pairs.append((name, changed))
            else:
                parts[name][rule.part], joins[name] = tensor, rule.options
        return _unique([*pairs, *((name, self._join(name, parts[name], joins[name])) for name in parts)])


class Spellings:
    """Files of tensor_maps/spellings/, applied one after the other."""

    def __init__(self, names: Sequence[str], variables: Variables) -> None:
        self._spellings = [_Spelling(name, variables) for name in names]

    def respell(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        for spelling in self._spellings:
            tensors = spelling.respell(tensors)
        return dict(tensors)

    def locate(self, name: str) -> tuple[str, int]:
        """The released name of the tensor that holds `name`, and the row at which `name` starts in it."""
        name, first = unwrapped(name), 0
        for spelling in self._spellings:
            name, row = spelling.locate(name)
            first += row
        return name, first

"""Molmo2 as transformers' own class saves it after quantization.

That class splits the fused projections on loading, so each part is quantized on its own. On saving it
joins the weights again, joins the attention's scales end to end, and leaves the MLP's under the parts' names.
"""

import re
from collections.abc import Collection, Iterable
from itertools import accumulate, pairwise

from molmo_gguf.arithmetic import ceil_div
from molmo_gguf.decode.ledger import Ledger, Module, refusal
from molmo_gguf.decode.packing import piece
from molmo_gguf.source.stored import Stored
from molmo_gguf.tensors import Joined, Tensor

_ATTENTION, _MLP = "self_attn.att_proj", "mlp.ff_proj"
_MLP_PARTS = ("mlp.up_proj", "mlp.gate_proj")
_LONE_PART = re.compile(r"(.*transformer\.blocks\.\d+\.)mlp\.up_proj\.weight")


def join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else Joined(parts)


def pieces(stored: Stored, lengths: Iterable[int]) -> list[Stored]:
    return [piece(stored, start, stop) for start, stop in pairwise(accumulate(lengths, initial=0))]


def _part_names(module: Module, suffix: str) -> list[str]:
    names = [module.name.removesuffix(_MLP) + part + suffix for part in _MLP_PARTS]
    return names if module.name.endswith(_MLP) and names[0] in module.ledger.left else []


def has(module: Module, suffix: str) -> bool:
    return module.has(suffix) or bool(_part_names(module, suffix))


def _attention_heights(ledger: Ledger) -> list[int]:
    text = ledger.config.section("text_config")
    heads = text.integer("num_attention_heads")
    head = text.integer("head_dim", text.integer("hidden_size") // heads)
    return [heads * head, *[text.integer("num_key_value_heads", heads) * head] * 2]


def heights(module: Module, weight: Stored, suffix: str) -> list[int]:
    """The rows of each part of `weight` that has scales of its own; as a rule there is one part."""
    if _part_names(module, suffix):
        found = [weight.shape[0] // 2] * 2
    elif module.name.endswith(_ATTENTION) and module.has(suffix):
        stored = module.ledger.checkpoint.stored
        mlp_is_split = module.name.removesuffix(_ATTENTION) + _MLP_PARTS[0] + suffix in stored
        if not mlp_is_split and stored[module.name + suffix].shape != (3,):
            return [weight.shape[0]]
        found = _attention_heights(module.ledger)
    else:
        return [weight.shape[0]]
    if sum(found) != weight.shape[0]:
        raise refusal(weight, f"has {weight.shape[0]} rows, but its parts should have {found}")
    return found


def take(
    module: Module, suffix: str, dtypes: Collection[str], part_rows: list[int], block_heights: Iterable[int]
) -> list[Stored]:
    """Each part's share of a companion of the weight, such as its scales."""
    if names := _part_names(module, suffix):
        return [module.take_named(name, dtypes) for name in names]
    stored = module.take(suffix, dtypes)
    if len(part_rows) == 1:
        return [stored]
    for height in (1, max(part_rows), *block_heights):
        lengths = [ceil_div(rows, height) for rows in part_rows]
        if stored.shape[:1] == (sum(lengths),):
            return pieces(stored, lengths)
    raise refusal(stored, f"has shape {list(stored.shape)}, which does not fit parts of {part_rows} rows")


def rejoin(ledger: Ledger) -> None:
    """Packed weights have another suffix, so their MLP parts were not joined at all."""
    for match in filter(None, map(_LONE_PART.fullmatch, list(ledger.tensors))):
        names, whole = [f"{match[1]}{part}.weight" for part in _MLP_PARTS], f"{match[1]}{_MLP}.weight"
        shapes = [ledger.tensors[name].shape for name in names if name in ledger.tensors]
        if len(shapes) == 2 and shapes[0] == shapes[1] and whole not in ledger.checkpoint.stored:
            ledger.tensors[whole] = Joined([ledger.tensors.pop(name) for name in names])

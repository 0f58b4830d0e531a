"""What a tensor's name says about its place in a model, for any architecture."""

import re

from gguf import LlamaFileType

_LAYER = re.compile(r"(?<![^.])(\w*layers?|\w*blocks?|blk|h|transformer)\.(\d{1,9})\.", re.ASCII)
_EXPERT = re.compile(r"(?<![^.])experts\.\d+\.", re.ASCII)
_PART = re.compile(r"(?:(?:model|module|_orig_mod|base_model|vision_backbone)\.)*[^.]*")


def fold(name: str) -> tuple[str, int]:
    """The name with * for its layer and expert, and the layer; -1 if it is in none."""
    first = _LAYER.search(name)
    return _EXPERT.sub("experts.*.", _LAYER.sub(r"\1.*.", name)), int(first[2]) if first else -1


def role(name: str) -> str:
    """The folded name as published inventories spell it, where blocks are layers too."""
    return fold(name)[0].replace(".blocks.*.", ".layers.*.")


def checkpoint_part(name: str) -> str:
    """The first level of the name that is more than a container."""
    match = _PART.match(name)
    assert match
    return match[0]


def gguf_part(name: str) -> str:
    return {"v": "vision", "mm": "projector"}.get(name.partition(".")[0], "text")


def file_type_name(number: object) -> str:
    """A GGUF's `general.file_type` as --outtype names it."""
    names = {41: "q2_0"} | {int(kind): kind.name.partition("_")[2].lower() for kind in LlamaFileType}
    return names.get(number, "unknown") if isinstance(number, int) else "unknown"

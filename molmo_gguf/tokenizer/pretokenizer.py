"""Naming a byte-level pre-tokenizer for llama.cpp, by its definition."""

import json
from typing import Any

from molmo_gguf.errors import InputError
from molmo_gguf.source.config import Config

_CONTRACTIONS = r"'s|'t|'re|'ve|'m|'ll|'d"
_GPT2 = _CONTRACTIONS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"


def _cl100k_style(word: str, number: str, letters: str) -> str:
    return (
        rf"(?i:{_CONTRACTIONS})|[^\r\n\p{{L}}\p{{N}}]?{word}+|{number}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_NAMES = {
    (_cl100k_style(r"\p{L}", _DIGIT, r"\p{L}"),): "qwen2",
    (_cl100k_style(r"[\p{L}\p{M}]", _DIGIT, r"\p{L}\p{M}"),): "qwen35",
    (_cl100k_style(r"\p{L}", _DIGIT + "{1,3}", r"\p{L}"),): "dbrx",
    (_GPT2,): "olmo",
    (_DIGIT, _GPT2): "smollm",
}
# Other ways to write the same splits.
_SYNONYMS = {
    "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])": f"(?i:{_CONTRACTIONS})",
    r"\p{N}{1}": _DIGIT,
}


def steps(definition: Any) -> list[dict[str, Any]]:
    """The parts of one of tokenizer.json's pipelines, with sequences flattened."""
    if not isinstance(definition, dict):
        return []
    inner = [value for value in definition.values() if isinstance(value, list)]
    if definition.get("type") == "Sequence" and inner:
        return [step for part in inner[0] for step in steps(part)]
    return [definition]


def _splits(step: dict[str, Any]) -> list[str]:
    match step:
        case {"type": "ByteLevel"} if not step.get("add_prefix_space"):
            return [_GPT2] if step.get("use_regex", True) else []
        case {"type": "Digits", "individual_digits": True}:
            return [_DIGIT]
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": behavior} if (
            behavior == "Isolated" or (behavior == "Removed" and step.get("invert"))
        ):
            return [pattern]
    return [json.dumps(step)]


def _name(patterns: list[str], label: str) -> str:
    for other, usual in _SYNONYMS.items():
        patterns = [pattern.replace(other, usual) for pattern in patterns]
    if tuple(patterns) not in _NAMES:
        raise InputError(
            f"{label}: the pre-tokenizer {' then '.join(patterns)[:300] or '(none)'} is not one that this "
            f"converter can name for llama.cpp ({', '.join(_NAMES.values())}). Use the base model's."
        )
    return _NAMES[tuple(patterns)]


def from_definition(definition: Any, label: str) -> str:
    return _name([pattern for step in steps(definition) for pattern in _splits(step)], label)


def from_class(config: Config, usual: str) -> str:
    """vocab.json and merges.txt hold no definition: the tokenizer's class and the model family imply it."""
    if pattern := config.get("pretokenize_regex"):
        return _name([str(pattern)], config.file)
    name = str(config.get("tokenizer_class"))
    if name.startswith("Qwen") and not usual.startswith("qwen"):
        return "qwen2"
    # OLMo 2's tokenizer calls itself GPT-2's but splits as cl100k does.
    return "olmo" if name.startswith("GPT") and usual != "dbrx" else usual

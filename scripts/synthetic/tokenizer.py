"""A byte-level BPE tokenizer of any size, with Qwen2's splits."""

import itertools
import string
from collections.abc import Mapping
from typing import Any

from gguf.vocab import bytes_to_unicode

_SPLITS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def tokenizer_files(words: int, special: Mapping[str, int], **roles: str) -> dict[str, Any]:
    """`words` ordinary tokens, then the `special` ones at their ids. `roles` go to tokenizer_config.json."""
    runs = (itertools.product(string.ascii_lowercase, repeat=length) for length in itertools.count(1))
    space = bytes_to_unicode()[ord(" ")]  # as in most real tokens; it takes more memory than ASCII
    longer = [
        space + "".join(run) for run in itertools.islice(itertools.chain.from_iterable(runs), words - 256)
    ]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": _SPLITS}, "behavior": "Isolated", "invert": False}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [{"id": number, "content": text, **flags} for text, number in special.items()],
            "normalizer": {"type": "NFC"},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
            "post_processor": byte_level,
            "decoder": byte_level,
            "model": {
                "type": "BPE",
                "vocab": {text: n for n, text in enumerate([*bytes_to_unicode().values(), *longer])},
                "merges": [[text[:-1], text[-1]] for text in longer],
            },
        },
        "tokenizer_config.json": {"tokenizer_class": "Qwen2Tokenizer", **roles},
    }

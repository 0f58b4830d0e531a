"""Measures of how far llama.cpp's results lie from the reference's."""

from collections.abc import Callable
from itertools import zip_longest

import numpy as np

from molmo_gguf.tensors import Array


def token_difference(
    expected: list[list[int]], found: list[list[int]], spell: Callable[[int], str | None]
) -> str | None:
    """Describe the first difference between two prompts' text tokens, each cut at the images."""
    if len(expected) != len(found):
        return f"the prompt has places for {len(found) - 1} images, not {len(expected) - 1}"

    def describe(token: int | None) -> str:
        return "nothing" if token is None else f"{token} ({spell(token)!r})"

    for number, texts in enumerate(zip(expected, found, strict=True)):
        for position, (ours, theirs) in enumerate(zip_longest(*texts)):
            if ours != theirs:
                where = f"text token {position}" + (f" after image {number}" if number else "")
                return f"{where} is {describe(theirs)} in llama.cpp and {describe(ours)} in the source"
    return None


def relative_error(found: Array, expected: Array) -> float:
    expected = expected.astype(np.float64)
    return float(np.linalg.norm(found - expected) / max(float(np.linalg.norm(expected)), 1e-30))


def logprobs_of(logits: Array, ids: Array) -> Array:
    """The log-probabilities of some tokens at each position."""
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    logprobs = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return np.take_along_axis(logprobs, ids, -1)


def typical_error(found: Array, expected: Array) -> float:
    """The RMS difference of log-probabilities, at the median position.

    Rounding can flip a mixture's choice of expert at one position; a wrong conversion shows at all of them.
    """
    # Below this, float32 probabilities are zero, and the server reports a huge negative number.
    difference = np.maximum(found, -80) - np.maximum(expected, -80)
    return float(np.median(np.sqrt((difference**2).mean(-1))))


def kl_divergence(found: Array, expected: Array) -> float:
    """Mean KL(reference || llama.cpp), with all the tokens outside the top ones counted as one."""

    def complete(logprobs: Array) -> Array:
        top = np.exp(logprobs)
        shares: Array = np.concatenate([top, 1 - top.sum(-1, keepdims=True)], -1).clip(1e-7)
        return shares

    p, q = complete(expected), complete(found)
    return float(np.maximum((p * np.log(p / q)).sum(-1), 0).mean())

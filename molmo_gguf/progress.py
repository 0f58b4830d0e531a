"""How long work reports on itself. Warnings and notes go through `logging`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Progress:
    stage: str
    done: int
    total: int
    unit: Literal["bytes", "steps"] = "bytes"


OnProgress = Callable[[Progress], None]


def silent(progress: Progress) -> None:
    """The default callback."""

"""A toy model in Molmo2's layout that points at drawn shapes. scripts/train_pocket.py makes it."""

from pathlib import Path

CHECKPOINT = Path(__file__).resolve().parent / "checkpoint"

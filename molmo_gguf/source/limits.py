"""Bounds on input, far above any real model, so that a damaged file costs neither time nor memory."""

HEADER_BYTES = 16_000_000  # of one weights file's table of contents
TEXT_BYTES = 64_000_000  # of one JSON or text file
JSON_VALUES = 3_000_000
JSON_DEPTH = 64
TENSORS = 100_000
LAYERS = 4096
AXES = 8
VOCABULARY = 4_000_000

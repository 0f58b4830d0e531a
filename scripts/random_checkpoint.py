#!/usr/bin/env python3
"""Write a checkpoint of a released model's size and layout, with random weights."""

import argparse
from pathlib import Path

from synthetic import checkpoint, grounding, molmo, qwen

PRESETS = molmo.PRESETS | grounding.PRESETS | qwen.PRESETS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=PRESETS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dtype", choices=["BF16", "F16", "F32"], default="BF16")
    parser.add_argument("--fill", choices=["random", "sparse", "header"], default="random")
    parser.add_argument("--layers", type=int, help="of the text model")
    parser.add_argument("--vocab", type=int)
    args = parser.parse_args()
    sizes = {name: value for name in ("layers", "vocab") if (value := getattr(args, name))}
    print(checkpoint.write(PRESETS[args.model](**sizes), args.folder, args.dtype, args.fill))


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""`python convert_molmo.py ARGS` is `molmo-gguf convert ARGS`."""

import sys

try:
    from molmo_gguf.cli import main
except ModuleNotFoundError as error:
    sys.exit(f"error: the package {error.name} is missing. Run `pip install .` in this folder first.")

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])

"""Print the tables of docs/parity.md: llama-server against the goldens. `python scripts/divergence.py`"""

import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from molmo_gguf.conversion import convert

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
support = import_module("support")

DEFAULT_FLAGS = ("-c", 4096, "-ub", 2048)  # the default cache and flash attention


def measure(golden: str, outtype: str, folder: Path) -> str:
    model = folder / f"{golden}-{outtype}.gguf"
    convert(support.checkpoint(golden), model, outtype=outtype, mmproj_type=outtype)
    cases = [case for case in support.cases(golden) if "frames" not in case.entry]
    text, images, same = 0.0, 0.0, 0
    with support.server(model, *(() if outtype == "f32" else DEFAULT_FLAGS)) as server:
        for case in cases:
            _, logprobs = support.first_token(server, case.question, case.images)
            error = support.logprob_error(logprobs, case.logits)
            text, images = (text, max(images, error)) if case.images else (max(text, error), images)
            same += max(logprobs, key=logprobs.get) == case.logits.argmax()
    return f"{text:.1e} / {images:.1e}, {same} of {len(cases)}"


def main() -> None:
    goldens = sys.argv[1:] or list(support.GOLDENS)
    print("| Golden | F32 | F16 | Q8_0 |\n|---|---|---|---|")
    with TemporaryDirectory() as folder:
        for golden in goldens:
            cells = [measure(golden, outtype, Path(folder)) for outtype in ("f32", "f16", "q8_0")]
            print(f"| `{golden}` | {' | '.join(cells)} |", flush=True)
    print("\n| Case | Largest change of a logit | Same first token |\n|---|---|---|")
    for case in (case for golden in goldens for case in support.cases(golden)):
        if "logits_per_run" in case.arrays:
            whole = case.arrays["logits"]
            same = "yes" if whole.argmax() == case.logits.argmax() else "no"
            print(f"| `{case.golden}` {case.name} | {np.abs(whole - case.logits).max():.2f} | {same} |")


if __name__ == "__main__":
    main()

"""Downloads go through pip, so that the user's index, mirror, proxy and credentials all apply."""

import subprocess
import sys

from molmo_gguf.errors import WorkError


def pip(*args: str, wanted: str, otherwise: str) -> None:
    """Run pip to get `wanted`. `otherwise` tells the user how to do without it."""
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-input", "--quiet", *args]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        said = "\n".join(done.stderr.strip().splitlines()[-8:])
        raise WorkError(
            f"pip could not get {wanted}:\n{said}\nCheck the network and pip's index, or {otherwise}."
        )

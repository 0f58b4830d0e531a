"""The source model's own forward pass, against which `verify --run` checks a conversion.

Nothing here reads the tensor maps or the plan: a mistake in those must not be repeated here.
A family is one module with a subclass of `Reference`, and a line in FAMILIES.
"""

from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from molmo_gguf.errors import InputError, install_extra
from molmo_gguf.source.checkpoint import Checkpoint
from molmo_gguf.tensors import Tensor

if TYPE_CHECKING:
    from molmo_gguf.reference.base import Reference

# By the config's `model_type`. Imported on demand, because transformers takes seconds to load.
FAMILIES = {
    "molmo": "molmo1.Molmo1",
    "molmo2": "molmo2.Molmo2",
    "molmo_point": "molmo_point.MolmoPoint",
    "molmo3": "molmo3.Molmo3",
    "qwen3_vl": "qwen.Qwen",
    "qwen3_5": "qwen.Qwen",
    "qwen3_5_text": "qwen.Qwen",
}


def require_packages() -> None:
    if missing := [name for name in ("torch", "transformers") if find_spec(name) is None]:
        raise InputError(f"the reference pass needs {' and '.join(missing)}. {install_extra('verify')}")


def load(
    checkpoint: Checkpoint, tensors: Mapping[str, Tensor], variant: str | None = None, resident: bool = False
) -> "Reference":
    """The reference for a checkpoint's decoded tensors.

    Matrices are read as they are used and then forgotten, unless `resident` keeps them, as a timing needs.
    """
    require_packages()
    from molmo_gguf.reference.weights import Weights

    kind = checkpoint.config.get("model_type")
    if kind not in FAMILIES:
        raise InputError(f"{checkpoint.folder.label}: there is no reference pass for model type {kind!r}")
    module, name = FAMILIES[kind].split(".")
    family: type[Reference] = getattr(import_module(f"{__name__}.{module}"), name)
    return family(checkpoint, Weights(tensors, resident), variant)

"""From a checkpoint to the tensors and keys of its GGUF files, whatever their number types will be."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from molmo_gguf import models
from molmo_gguf.decode import decode, lora
from molmo_gguf.errors import InputError
from molmo_gguf.mapping.maps import Ledger, Target
from molmo_gguf.models.base import Inputs, Model
from molmo_gguf.source.checkpoint import Checkpoint
from molmo_gguf.source.files import Folder
from molmo_gguf.source.jsonio import read_text
from molmo_gguf.source.loading import ADAPTER_CONFIG, open_adapter, open_checkpoint
from molmo_gguf.source.local import LocalBlob, LocalFolder
from molmo_gguf.source.locate import locate
from molmo_gguf.source.shards import NoWeightsError

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
VARIANTS = ("molmo2", "molmoweb")


@dataclass(frozen=True)
class Translation:
    inputs: Inputs
    model: Model
    text: list[Target]
    vision: list[Target]
    dropped: dict[str, str]  # stored name to the reason
    unmapped: list[str]  # stored names
    problems: list[str]  # why it cannot be converted; empty if it can


def _base_folder(adapter: Checkpoint) -> tuple[Folder, str | None]:
    """The model that an adapter was trained on."""
    base = lora.base_of(adapter.config)
    how = f"Give the base model as SRC and the adapter as --lora {adapter.folder.label}."
    if not base:
        raise InputError(f"{adapter.folder.label} is an adapter that does not name its base model. {how}")
    if isinstance(adapter.folder, LocalFolder):
        own = adapter.folder.path.resolve()
        for path in (Path(base), own / base, own.parent / base):
            if os.path.isfile(path / "config.json"):  # noqa: PTH113  (no error for an absurd name)
                return locate(path)
    try:
        folder, _ = locate(base)
    except InputError as error:
        raise InputError(f"{adapter.folder.label} is an adapter for {base}, but {error} {how}") from None
    return folder, None


@contextmanager
def open_inputs(
    src: PathLike,
    *,
    revision: str | None = None,
    lora: PathLike | None = None,
    packing: str | None = None,
    variant: str | None = None,
    chat_template_file: PathLike | None = None,
    text_only: bool = False,
    planning: bool = False,
) -> Iterator[Inputs]:
    """Open and decode SRC, of any architecture. For `planning`, files that hold only a header will do."""
    if variant is not None and variant.lower() not in VARIANTS:
        raise InputError(f"--variant is {variant}, but must be one of {', '.join(VARIANTS)}.")
    template = None if chat_template_file is None else read_text(LocalBlob(Path(chat_template_file)))
    with ExitStack() as stack:

        def opened(folder: Folder, weights: str | None) -> Checkpoint:
            stack.callback(folder.close)
            return open_checkpoint(folder, weights, planning)

        adapter = None
        if lora is not None:
            adapter = open_adapter(locate(lora)[0])
            stack.callback(adapter.folder.close)
        folder, weights = locate(src, revision)
        is_adapter = ADAPTER_CONFIG in folder.names()
        try:
            checkpoint = opened(folder, None if is_adapter and "adapter" in (weights or "") else weights)
            if is_adapter and adapter is None:
                log.warning("%s also holds an adapter, which is merged only with --lora.", folder.label)
        except NoWeightsError:
            if not is_adapter:
                raise
            if adapter:
                raise InputError(
                    f"{folder.label} is itself an adapter. Give its base model as SRC."
                ) from None
            adapter = open_adapter(folder)
            checkpoint = opened(*_base_folder(adapter))
        decoded = decode(checkpoint, packing)
        yield Inputs(checkpoint, decoded, adapter, variant and variant.lower(), template, text_only)


def translate(inputs: Inputs) -> Translation:
    """Apply the model's maps. Tensors that do not fit are reported in the result, not raised."""
    model = models.describe(inputs)
    if inputs.variant and model.variant is None:
        raise InputError(
            f"--variant is for Molmo2's layout, but {inputs.folder.label} is {model.name}. Omit it."
        )
    ledger = Ledger(model.tensors, model.variables)
    text, vision = (
        [*chain.from_iterable(map(part.store, ledger.apply(part.maps)))] if part else []
        for part in (model.text, model.vision)
    )
    written = {stored for target in (*text, *vision) for stored in target.tensor.stored}
    ledger.used |= {n for n in ledger.unmapped() if written.issuperset(model.tensors[n].stored)}

    dropped = dict(inputs.decoded.dropped)
    for name, reason in ledger.dropped.items():
        dropped |= {stored.name: reason for stored in model.tensors[name].stored if stored not in written}
    for name in ledger.used if not ledger.problems() else ():
        unread = (stored.name for stored in model.tensors[name].stored if stored not in written)
        dropped |= dict.fromkeys(unread, "no token of this model uses its rows")
    # An adapter may replace a tensor whole.
    kept = {stored for tensor in model.tensors.values() for stored in tensor.stored}
    for name, stored in inputs.checkpoint.stored.items():
        if inputs.adapter and stored not in kept:
            dropped.setdefault(name, "the adapter replaces it")
    unmapped = [stored.name for name in ledger.unmapped() for stored in model.tensors[name].stored]
    return Translation(inputs, model, text, vision, dropped, unmapped, ledger.problems())

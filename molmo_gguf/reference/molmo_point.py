"""MolmoPoint's answers, on transformers' Molmo2: they differ in names, the head and the pooling."""

from functools import cached_property
from typing import Any

import torch
from torch import nn

from molmo_gguf.reference.molmo2 import Molmo2
from molmo_gguf.reference.weights import Weights
from molmo_gguf.source.checkpoint import Checkpoint
from molmo_gguf.tensors import Joined

_NAMES = {"model.vit.": "model.vision_backbone.image_vit.", "model.connector.": "model.vision_backbone."}
_HEAD = ("lm_head.output_embeddings", "lm_head.new_output_embeddings")
_SLOTS = "model.vision_backbone.positional_embeddings.bias"


def _as_molmo2(name: str) -> str:
    return next((new + name.removeprefix(old) for old, new in _NAMES.items() if name.startswith(old)), name)


class MolmoPoint(Molmo2):
    overview_token = "<im_low>"
    unchecked = ("pointing, which runs in llama-molmo-point",)

    def __init__(self, checkpoint: Checkpoint, weights: Weights, variant: str | None) -> None:
        tensors = {_as_molmo2(name): tensor for name, tensor in weights.tensors.items()}
        if _HEAD[0] in tensors:
            tensors["lm_head.weight"] = Joined([tensors.pop(name) for name in _HEAD])
        super().__init__(checkpoint, Weights(tensors, weights.resident), variant)
        text, adapter = self.config["text_config"], self.config["adapter_config"]
        whole = {
            "vocab_size": text["vocab_size"] + text.get("additional_vocab_size", 128),
            "additional_vocab_size": 0,
        }
        self.config = {
            "model_type": "molmo2",
            "vit_config": self.config["vit_config"],
            "text_config": text | whole,
            "adapter_config": adapter | {"model_type": "molmo2"},
        }

    def knows_names(self) -> bool:
        return "model.transformer.wte.embedding" in self.weights.tensors

    def layout_flags(self) -> dict[str, Any]:
        return super().layout_flags() or {"use_single_crop_col_tokens": False}

    @cached_property
    def model(self) -> Any:
        model = super().model
        patches = torch.tensor([self.token("<im_patch>"), self.token(self.overview_token)])
        model.model.get_placeholder_mask = lambda ids, *_: torch.isin(ids, patches)[..., None]
        pooling = model.model.multi_modal_projector.image_pooling_2d
        if "model.vision_backbone.image_pooling_2d.wo.weight" not in self.weights.tensors:
            pooling.o_proj = nn.Identity()
        if _SLOTS in self.weights.tensors:
            model.model.multi_modal_projector.register_forward_pre_hook(self._note_windows)
            pooling.register_forward_pre_hook(self._add_slot_embeddings)
        return model

    def _note_windows(self, _: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        self._filled = (args[1] >= 0).sum(-1)

    def _add_slot_embeddings(self, _: nn.Module, args: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        """The query sums the embeddings of all slots, and divides by the number that hold a patch."""
        query, patches = args
        slots = self.weights[_SLOTS][: patches.shape[1]]
        return query + slots.sum(0) / self._filled[:, None, None], patches + slots

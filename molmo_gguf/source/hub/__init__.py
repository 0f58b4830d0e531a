"""A checkpoint on the Hugging Face hub, read while it downloads."""

from molmo_gguf.source.hub.folder import HubFolder

__all__ = ["HubFolder"]

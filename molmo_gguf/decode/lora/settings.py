"""What adapter_config.json says about how an adapter's matrices combine."""

import re
from typing import Any

from molmo_gguf.source.config import Config

MERGE_IN_PEFT = "Merge it with PEFT's merge_and_unload() and convert the result"
_UNSUPPORTED = (
    *("fan_in_fan_out", "target_parameters", "trainable_token_indices", "layer_replication"),
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "monteclora_config"),
)
_SUPPORTED_VARIANTS = ("use_dora", "use_rslora")
_INITS_THAT_KEEP_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal")


def base_of(config: dict[str, Any]) -> str | None:
    """The folder or hub repository that the adapter was trained on, if it says."""
    base = config.get("base_model_name_or_path")
    return base if isinstance(base, str) and base else None


def check_supported(config: Config) -> None:
    if str(config.get("peft_type")).upper() != "LORA":
        raise config.error("peft_type", f"but only LORA can be merged here. {MERGE_IN_PEFT}")
    for key, value in config.values.items():
        if value and (key in _UNSUPPORTED or (key.startswith("use_") and key not in _SUPPORTED_VARIANTS)):
            raise config.error(key, f"which cannot be merged here. {MERGE_IN_PEFT}")
    if config.get("init_lora_weights") not in _INITS_THAT_KEEP_THE_BASE:
        raise config.error("init_lora_weights", f"which changes the base weights too. {MERGE_IN_PEFT}")


def _owner(config: Config, patterns_key: str, key: str, module: str) -> tuple[Config, str]:
    """Where a module's setting is: under the first pattern that matches its name's end, else at `key`."""
    patterns = config.section(patterns_key)
    for pattern in patterns.values:
        try:
            if re.match(rf"(.*\.)?({pattern})$", module):
                return patterns, pattern
        except (re.error, RecursionError, OverflowError) as error:
            raise patterns.error(pattern, f"but its key is not a regular expression ({error})") from None
    return config, key


def scale(config: Config, module: str, rank: int) -> float:
    """What B @ A is multiplied by; `rank` is that of the stored matrices."""
    section, key = _owner(config, "rank_pattern", "r", module)
    if section.integer(key, 8) != rank:
        raise section.error(
            key, f"but the matrices of {module} have rank {rank}. Use the config saved with them"
        )
    section, key = _owner(config, "alpha_pattern", "lora_alpha", module)
    alpha = 0.0 if section.get(key) == 0 else section.number(key, 8)
    return alpha / float(rank**0.5 if config.flag("use_rslora", False) else rank)

"""What transformers makes of a folder's config and tokenizer. It fills in defaults and mends many
published files, so it has the last word on both. It takes seconds to import."""

import json
import math
from pathlib import Path
from typing import Any

from foretell.core.errors import ForetellError, explained

_TEXT_METHODS = ("__call__", "encode", "_encode_plus", "decode", "_decode")


def read_config(name: str, given: dict[str, Any]) -> Any:
    """As AutoConfig does. The tokenizer's class can depend on the model's name."""
    from transformers import CONFIG_MAPPING

    stored = json.loads(json.dumps(given), object_hook=_untagged)
    kind = stored.get("model_type")
    if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
        raise ForetellError(
            f"{name} has the architecture {kind!r}, which transformers does not know; "
            "remote code is never run"
        )
    if kind == "mistral" and "layer_types" in stored:
        kind = stored["model_type"] = "ministral"
    with explained(f"config.json of {name} is damaged"):
        for each in (stored, stored.get("text_config") or {}):
            _merge_rope_settings(name, each)
        config = CONFIG_MAPPING[kind].from_dict(stored)
    config.name_or_path = name
    return config


def _untagged(value: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers writes {"__float__": "Infinity"}."""
    return math.inf if value == {"__float__": "Infinity"} else value


def _merge_rope_settings(name: str, stored: dict[str, Any]) -> None:
    """Model cards tell users to add `rope_scaling`. Beside the newer `rope_parameters`,
    transformers would let it replace them all, theta included."""
    parameters = stored.get("rope_parameters")
    if not parameters:
        return
    parameters = parameters.get("full_attention", parameters)
    if scaling := stored.pop("rope_scaling", None):
        if "type" in scaling:
            parameters["rope_type"] = scaling["type"]
        parameters |= scaling
    old, new = stored.get("rope_theta"), parameters.get("rope_theta")
    if old and new and old != new:
        raise ForetellError(
            f"config.json of {name} sets rope_theta to {old}, and to {new} in rope_parameters; "
            "remove the one that the model was not trained with"
        )


def read_tokenizer(path: Path, config: Any) -> Any:
    from transformers import AutoTokenizer

    # mistral-common's tokenizer, which transformers prefers if it is installed, has no chat
    # template and does not read control tokens in text.
    return AutoTokenizer.from_pretrained(
        path, config=config, trust_remote_code=False, mistral_format=False
    )


def config_fields(config: Any) -> dict[str, Any]:
    """Those of a `ModelConfig`."""
    fields = json.loads(json.dumps(config.to_dict(), default=str))
    fields |= {alias: fields[own] for alias, own in config.attribute_map.items() if own in fields}
    if layers := getattr(config, "num_hidden_layers", None):  # which some derive from other fields
        fields["num_hidden_layers"] = layers
    if varying := config.per_layer_attributes:
        layers = enumerate(config.per_layer_config)
        fields["per_layer"] = {str(i): {n: getattr(at, n) for n in varying} for i, at in layers}
    if (text := config.get_text_config()) is not config:
        fields["text_config"] = config_fields(text)
    return dict(fields)


def tokenizer_fields(tokenizer: Any) -> dict[str, Any] | None:
    """Those of a `PlainTokenizer`, unless its class does more than the `tokenizers` library."""
    from transformers import PreTrainedTokenizerFast

    methods = (
        (getattr(type(tokenizer), n), getattr(PreTrainedTokenizerFast, n)) for n in _TEXT_METHODS
    )
    if any(own is not usual for own, usual in methods) or tokenizer.split_special_tokens:
        return None
    return {
        "backend": tokenizer.backend_tokenizer.to_str(),
        "special_tokens_map": tokenizer.special_tokens_map,
        "chat_template": tokenizer.chat_template,
        "response_template": getattr(tokenizer, "response_template", None),
    }

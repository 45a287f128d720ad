"""What a model's generation config asks of every request."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from foretell.core import checks
from foretell.core.bans import Bans
from foretell.core.errors import explained
from foretell.text.tokenizer import Tokenizer

log = logging.getLogger("foretell")

# Settings with which transformers would choose other tokens, and the value that switches each off.
_UNIMPLEMENTED: Mapping[str, object] = {
    "diversity_penalty": 0,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": None,
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}


@dataclass(frozen=True)
class Defaults:
    sampling: Mapping[str, Any]  # those that a request may override
    ends: frozenset[int]
    stop: tuple[str, ...]
    bans: Bans

    @staticmethod
    def read(config: Mapping[str, Any], ends: Iterable[Any], tokenizer: Tokenizer) -> "Defaults":
        """`ends` are more end tokens, or lists of them. What cannot be obeyed is warned of."""
        name = tokenizer.name
        ignored = [key for key, off in _UNIMPLEMENTED.items() if config.get(key) not in (None, off)]
        if ignored:
            log.warning("%s asks for %s, which is not implemented", name, " and ".join(ignored))

        with explained(f"the generation config of {name} is damaged"):
            named = (config.get("eos_token_id"), tokenizer.inner.eos_token_id, *ends)
            lists = (ids if isinstance(ids, list | tuple) else [ids] for ids in named)
            end_tokens = {token for ids in lists for token in ids if isinstance(token, int)}
            bans = _bans(config, end_tokens)
            stops = checks.texts("stop_strings", config.get("stop_strings"))
            # A control token is left out of the text, so a stop string could never find it there.
            added = tokenizer.inner.get_added_vocab() if stops else {}
            end_tokens |= {added[stop] for stop in stops if stop in added}

        sampling = {**config}
        if not config.get("do_sample"):
            sampling["temperature"] = 0
        elif config.get("temperature") is None:
            sampling["temperature"] = 1
        return Defaults(sampling, frozenset(end_tokens), stops, bans)


def _bans(config: Mapping[str, Any], ends: set[int]) -> Bans:
    def ids(field: str, values: Iterable[object] | None) -> tuple[int, ...]:
        return tuple(checks.integer(f"each of {field}", value, 0, 2**31) for value in values or ())

    words = {ids("bad_words_ids", word) for word in config.get("bad_words_ids") or ()}
    words -= {(), *((end,) for end in ends)}
    words |= {(token,) for token in ids("suppress_tokens", config.get("suppress_tokens"))}
    return Bans(
        frozenset(words),
        frozenset(ids("begin_suppress_tokens", config.get("begin_suppress_tokens"))),
        checks.integer("no_repeat_ngram_size", config.get("no_repeat_ngram_size") or 0, 0),
    )

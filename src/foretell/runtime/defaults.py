"""What a model's generation config, or its Modelfile, asks of every request."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from foretell.checkpoints.gguf.ollama import NO_MODELFILE, Modelfile
from foretell.core import checks
from foretell.core.bans import Bans
from foretell.core.errors import ForetellError, explained
from foretell.text.tokenizer import Tokenizer

# Settings with which a model's makers would get other tokens, and the values that switch each off.
_UNIMPLEMENTED: Mapping[str, tuple[object, ...]] = {
    "constraints": ([],),
    "dola_layers": (),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "force_words_ids": ([],),
    "forced_bos_token_id": (),
    "guidance_scale": (1,),
    "min_length": (0, 1),  # it counts the prompt
    "min_new_tokens": (0,),
    "num_beams": (1,),
    "penalty_alpha": (0,),
    "sequence_bias": ([], {}),
    "token_healing": (False,),
    "watermarking_config": (),
}
# Those that leave greedy decoding alone.
_UNIMPLEMENTED_SAMPLING: Mapping[str, tuple[object, ...]] = {
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "mirostat": (0,),
    "sampler_sequence": ("",),
    "top_h": (),
    "typical_p": (1,),
    "xtc_probability": (0,),
}
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_WHOLE_CONTEXT = 2**31  # tokens


@dataclass(frozen=True)
class Defaults:
    name: str  # of the model
    sampling: Mapping[str, Any]  # those that a request may override
    ends: frozenset[int]
    stop: tuple[str, ...]
    bans: Bans
    penalty_window: int  # as in Sampling
    modelfile: Modelfile

    @staticmethod
    def read(
        config: Mapping[str, Any],
        ends: Iterable[Any],
        tokenizer: Tokenizer,
        modelfile: Modelfile = NO_MODELFILE,
    ) -> "Defaults":
        """`ends` are more end tokens, or lists of them."""
        name = tokenizer.name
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
        last = config.get("penalty_last_n")
        last = None if last is None else checks.integer("penalty_last_n", last, -1)
        if last == 0:  # llama.cpp's way to switch penalties off, as -1 is its whole context
            sampling |= dict.fromkeys(_PENALTIES)
        window = _WHOLE_CONTEXT if last == -1 else last or 0
        return Defaults(name, sampling, frozenset(end_tokens), stops, bans, window, modelfile)

    def refuse_unimplemented(self, *, samples: bool) -> None:
        """Raises if a setting that is not implemented would choose a request's tokens."""
        advice = "remove it from generation_config.json in a copy of the model"
        self._refuse(_UNIMPLEMENTED, advice)
        if samples:
            self._refuse(
                _UNIMPLEMENTED_SAMPLING, "use a temperature of 0, at which it does nothing"
            )

    def opened(self, messages: Sequence[Any]) -> list[Any]:
        """A conversation with the model's own opening: its system prompt, unless the conversation
        begins with one, and then its example turns."""
        system, examples = self.modelfile.system, self.modelfile.messages
        if messages[0].get("role") in ("system", "developer"):
            return [messages[0], *examples, *messages[1:]]
        return [*([{"role": "system", "content": system}] if system else []), *examples, *messages]

    def _refuse(self, settings: Mapping[str, tuple[object, ...]], advice: str) -> None:
        given = {key: self.sampling.get(key) for key in settings}
        asked = [f"{k}={value}" for k, value in given.items() if value not in (None, *settings[k])]
        if asked:
            raise ForetellError(
                f"{self.name} asks for {' and '.join(asked)}, which is not implemented; {advice}"
            )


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

"""Heats on GGUF files, each beside llama.cpp on the same file."""

from collections.abc import Callable
from typing import Any

import unpaired
from engines import LlamaServer
from heats import AUTO, Track, llama_drafts
from race import Contender

LOOKUP = "--spec-type ngram-simple"


def on_file(model: str, kind: str) -> Callable[[Track], Any]:
    def heat(track: Track) -> Any:
        name, is_paired = f"{model} {kind}", model == "target"
        choices = (llama_drafts(3, 0.4), llama_drafts(7, 0.6)) if is_paired else ()
        plain = Contender(
            f"llama.cpp {name}", track.start(LlamaServer(track.peers, kind, model=model))
        )
        drafted = track.best_llama(kind, LOOKUP, *choices, model=model)
        engine = track.foretell(model=str(track.peers / f"{model}-{kind}.gguf"))
        chat = {} if is_paired else unpaired.options()
        ours = Contender(f"{name} plain", engine, chat, plain.name)
        drafted.base = drafted.plain = plain.name
        default = Contender(f"{name} default", engine, AUTO | chat, plain.name, ours.name)
        everyone = [plain, drafted, ours, default]
        return track.race(*everyone) if is_paired else unpaired.run(track, everyone, track.cases)

    heat.__name__ = f"{model}_{kind}"
    return heat


HEATS = [on_file(model, kind) for model in ("target", "unpaired") for kind in ("Q4_K_M", "Q8_0")]

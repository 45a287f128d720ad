"""Heats on GGUF files, each beside llama.cpp on the same file."""

from collections.abc import Callable
from typing import Any

import unpaired
from engines import MIXTURE, LlamaServer
from heats import AUTO, Track, llama_drafts
from race import Contender
from transformers import AutoTokenizer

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


def hybrid(track: Track) -> Any:
    """Its weights are random, so only plain decoding and prompts mean anything."""
    theirs = Contender(
        "llama.cpp hybrid", track.start(LlamaServer(track.peers, "Q8_0", model="hybrid"))
    )
    engine = track.foretell(model=str(track.peers / "hybrid-Q8_0.gguf"))
    cases = [case._replace(prompt=case.prompt[:128]) for case in track.cases[-2:]]
    return track.race(
        theirs, Contender("hybrid plain", engine, base=theirs.name), cases=cases, count=32
    )


def mixture(track: Track) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(MIXTURE)
    chats = ([{"role": "user", "content": case.text}] for case in track.cases)
    prompts = (tokenizer.apply_chat_template(each, add_generation_prompt=True) for each in chats)
    cases = [
        case._replace(prompt=own["input_ids"])
        for case, own in zip(track.cases, prompts, strict=True)
    ]
    plain = Contender(
        "llama.cpp mixture", track.start(LlamaServer(track.peers, "Q8_0", model="mixture"))
    )
    drafted = track.best_llama("Q8_0", LOOKUP, model="mixture")
    drafted.base = drafted.plain = plain.name
    engine = track.foretell(model=str(track.peers / "mixture-Q8_0.gguf"))
    ours = Contender("mixture plain", engine, base=plain.name)
    default = Contender("mixture default", engine, AUTO, plain.name, ours.name)
    return track.race(plain, drafted, ours, default, cases=cases)


HEATS = [
    *(on_file(model, kind) for model in ("target", "unpaired") for kind in ("Q4_K_M", "Q8_0")),
    hybrid,
    mixture,
]

"""Suites on GGUF files, each beside llama.cpp and its forks on the same file."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import unpaired
from engines import MIXTURE, LlamaServer
from suites import AUTO, Setup, llama_drafts
from timing import Contender
from transformers import AutoTokenizer

LOOKUP = "--spec-type ngram-simple"


def forks(setup: Setup, model: str, kind: str, base: str) -> Iterator[Contender]:
    """Each plain, and at the best of its speculative settings that suit the model."""
    for command, *choices in setup.forks:
        server = {"model": model, "command": command}
        started = setup.start(LlamaServer(setup.peers, kind, **server))
        yield (plain := Contender(f"{command} {model} {kind}", started, base=base))
        if usable := [each for each in choices if model == "target" or "draft" not in each]:
            drafted = setup.best_llama(kind, *usable, name=command, **server)
            yield replace(drafted, base=base, plain=plain.name)


def on_file(model: str, kind: str) -> Callable[[Setup], Any]:
    def suite(setup: Setup) -> Any:
        name, is_paired = f"{model} {kind}", model == "target"
        choices = (llama_drafts(3, 0.4), llama_drafts(7, 0.6)) if is_paired else ()
        plain = Contender(
            f"llama.cpp {name}", setup.start(LlamaServer(setup.peers, kind, model=model))
        )
        drafted = setup.best_llama(kind, LOOKUP, *choices, model=model)
        engine = setup.foretell(model=str(setup.peers / f"{model}-{kind}.gguf"))
        chat = {} if is_paired else unpaired.options()
        ours = Contender(f"{name} plain", engine, chat, plain.name)
        drafted.base = drafted.plain = plain.name
        default = Contender(f"{name} default", engine, AUTO | chat, plain.name, ours.name)
        everyone = [plain, drafted, ours, default, *forks(setup, model, kind, plain.name)]
        return setup.compare(*everyone) if is_paired else unpaired.run(setup, everyone, setup.cases)

    suite.__name__ = f"{model}_{kind}"
    return suite


def hybrid(setup: Setup) -> Any:
    """Its weights are random, so only plain decoding and prompts mean anything."""
    theirs = Contender(
        "llama.cpp hybrid", setup.start(LlamaServer(setup.peers, "Q8_0", model="hybrid"))
    )
    engine = setup.foretell(model=str(setup.peers / "hybrid-Q8_0.gguf"))
    cases = [case._replace(prompt=case.prompt[:128]) for case in setup.cases[-2:]]
    return setup.compare(
        theirs, Contender("hybrid plain", engine, base=theirs.name), cases=cases, count=32
    )


def mixture(setup: Setup) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(MIXTURE)
    chats = ([{"role": "user", "content": case.text}] for case in setup.cases)
    prompts = (tokenizer.apply_chat_template(each, add_generation_prompt=True) for each in chats)
    cases = [
        case._replace(prompt=own["input_ids"])
        for case, own in zip(setup.cases, prompts, strict=True)
    ]
    plain = Contender(
        "llama.cpp mixture", setup.start(LlamaServer(setup.peers, "Q8_0", model="mixture"))
    )
    drafted = setup.best_llama("Q8_0", LOOKUP, model="mixture")
    drafted.base = drafted.plain = plain.name
    engine = setup.foretell(model=str(setup.peers / "mixture-Q8_0.gguf"))
    ours = Contender("mixture plain", engine, base=plain.name)
    default = Contender("mixture default", engine, AUTO, plain.name, ours.name)
    return setup.compare(plain, drafted, ours, default, cases=cases)


SUITES = [
    *(on_file(model, kind) for model in ("target", "unpaired") for kind in ("Q4_K_M", "Q8_0")),
    hybrid,
    mixture,
]

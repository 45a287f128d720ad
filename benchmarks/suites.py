"""Which engines are compared. Those of one suite are in memory together, in up to 20 GB."""

import colorsys
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engines import SMALL, TARGET, Engine, LlamaServer, Worker
from timing import Case, Contender, compare, decode_speed

AUTO = {"draft": ["auto"]}
BOTH = "--spec-type draft-simple,ngram-simple"


@dataclass
class Setup:
    """What every suite needs."""

    peers: Path
    cases: Sequence[Case]
    documents: Sequence[Case]  # long prompts, of which longer ones are made
    tuning: Sequence[Case]  # other prompts: the first warms up, and peers are tuned on the rest
    count: int  # new tokens
    chat: Callable[[str], list[int]]
    forks: Sequence[Sequence[str]] = ()  # of llama.cpp: a command, and flags that make it draft
    stack: ExitStack = field(default_factory=ExitStack)

    def start(self, engine: Engine) -> Engine:
        return self.stack.enter_context(engine)

    def foretell(self, environment: Mapping[str, str] | None = None, **settings: Any) -> Engine:
        return self.start(
            Worker("foretell", environment=environment, **{"model": TARGET} | settings)
        )

    def openvino(self, *, drafting: bool) -> Engine:
        model, draft = str(self.peers / "target-ov"), str(self.peers / "draft-ov")
        python = self.peers / "ov/bin/python"
        return self.start(
            Worker("openvino", python, model=model, draft=draft if drafting else None)
        )

    def transformers(self) -> Engine:
        return self.start(Worker("transformers", model=TARGET, draft=SMALL))

    def compare(self, *contenders: Contender, cases: Sequence[Case] = (), count: int = 0) -> Any:
        return compare(contenders, cases or self.cases, self.tuning[0], count or self.count)

    def trial(self, name: str, engine: Engine, options: Mapping[str, Any]) -> float:
        engine.run(self.tuning[0].prompt, 4, options)
        speed = decode_speed([engine.run(case.prompt, 40, options) for case in self.tuning[1:]])
        print(f"tuning {name} {options}: {speed:.1f} tok/s", file=sys.stderr, flush=True)
        return speed

    def best_of(self, name: str, engine: Engine, *choices: Mapping[str, Any]) -> Contender:
        best = max(choices, key=lambda options: self.trial(name, engine, options))
        return Contender(f"{name} {best}", engine, best, plain=f"{name} plain")

    def best_llama(
        self, kind: str, *choices: str, name: str = "llama.cpp", **server: Any
    ) -> Contender:
        def trial(flags: str) -> float:
            with LlamaServer(self.peers, kind, flags, **server) as started:
                return self.trial(f"{name} {kind} {flags}", started, {})

        flags = max(choices, key=trial) if choices[1:] else choices[0]
        started = self.start(LlamaServer(self.peers, kind, flags, **server))
        return Contender(f"{name} {server.get('model', 'target')} {kind} {flags}", started)


def llama_drafts(most: int, least_chance: float) -> str:
    return f"{BOTH} --spec-draft-n-max {most} --spec-draft-p-min {least_chance}"


def against(base: str, name: str, engine: Engine, options: Mapping[str, Any]) -> Contender:
    return Contender(name, engine, options, base=base, plain=base)


def random_draft(folder: Path) -> str:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    if not folder.exists():
        config = AutoConfig.from_pretrained(SMALL)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder)
    return str(folder)


def _against_peer(setup: Setup, plain: Contender, drafted: Contender, **settings: Any) -> Any:
    """A peer runs both plain and at its best speculative setting. Its best is the faster."""
    engine = setup.foretell()
    drafted.base = drafted.plain = plain.name
    ours = Contender(f"Foretell plain, beside {plain.name}", engine, base=plain.name)
    default = Contender(f"Foretell, beside {plain.name}", engine, AUTO, plain.name, ours.name)
    return setup.compare(plain, drafted, ours, default, **settings)


def llama_cpp(setup: Setup) -> Any:
    choices = llama_drafts(3, 0), llama_drafts(7, 0.4), llama_drafts(15, 0.5)
    drafted = setup.best_llama("bf16", *choices)
    plain = Contender("llama.cpp", setup.start(LlamaServer(setup.peers, "bf16")))
    return _against_peer(setup, plain, drafted)


def openvino(setup: Setup) -> Any:
    counts = ({"num_assistant_tokens": count} for count in (3, 5, 7))
    drafted = setup.best_of("OpenVINO", setup.openvino(drafting=True), *counts)
    return _against_peer(setup, Contender("OpenVINO", setup.openvino(drafting=False)), drafted)


def transformers(setup: Setup) -> Any:
    engine, assisted = (
        setup.transformers(),
        [{"assistant": {}}, {"assistant": {"num_assistant_tokens": 5}}],
    )
    drafted = setup.best_of("transformers", engine, *assisted, {"prompt_lookup_num_tokens": 10})
    return _against_peer(setup, Contender("transformers", engine), drafted)


def drafts(setup: Setup) -> Any:
    default, warm = setup.foretell(), {"temperature": 0.7}
    useless = {"draft": [random_draft(setup.peers / "random-draft")]}
    return setup.compare(
        Contender("plain", default),
        against("plain", "a draft of random weights", default, useless),
        # The default's drafters in the other order: a team of its own, which the run at 0.7 cannot
        # learn this prompt's answer from.
        against("plain", "default", default, {"draft": ["lookup", SMALL]}),
        against("plain", "no draft model", default, {"draft": ["lookup"]}),
        Contender("plain at 0.7", default, warm),
        against("plain at 0.7", "default at 0.7", default, AUTO | warm),
    )


def baseline(setup: Setup) -> Any:
    """Against another version of Foretell, installed in the environment `baseline` of the peers.

    That folder also holds the worker.py of that version.
    """
    python, script = (setup.peers / "baseline" / each for each in ("bin/python", "worker.py"))
    old = setup.start(Worker("foretell", python, {"PYTHONPATH": ""}, script, model=TARGET))
    new = setup.foretell()
    return setup.compare(
        Contender("baseline plain", old),
        against("baseline plain", "plain, against the baseline", new, {}),
        Contender("baseline default", old, AUTO),
        against("baseline default", "default, against the baseline", new, AUTO),
    )


def large_draft(setup: Setup) -> Any:
    engine = setup.foretell(model="HuggingFaceTB/SmolLM2-360M-Instruct")
    return setup.compare(
        Contender("360M plain", engine),
        against("360M plain", "360M drafted by the 1.7B", engine, {"draft": [TARGET]}),
    )


def quantized(setup: Setup) -> Any:
    contenders = []
    for weights in ("int8", "q4", "int4"):
        plain = Contender(f"{weights} plain", engine := setup.foretell(weights=weights))
        contenders += [plain, against(plain.name, weights, engine, AUTO)]
    return setup.compare(*contenders)


def avx2(setup: Setup) -> Any:
    engine = setup.foretell({"FORETELL_ISA": "avx2"})
    return setup.compare(
        Contender("AVX2 plain", engine), against("AVX2 plain", "AVX2", engine, AUTO)
    )


def rewrite(setup: Setup) -> Any:
    """The file is 60 lines of Python's own colorsys module.

    They are whole functions: given a broken one, the model writes on past the end of the file.
    """
    functions = (colorsys.rgb_to_hls, colorsys.hls_to_rgb, colorsys._v, colorsys.rgb_to_hsv)
    source = "\n".join(map(inspect.getsource, functions))
    request = "Rename the function _v to _channel in this file. Reply with the whole file."
    case = Case("rewrite", setup.chat(f"{request}\n\n```python\n{source}```"))
    return setup.compare(
        Contender("rewrite plain", setup.foretell()),
        against(
            "rewrite plain", "rewrite with prediction", setup.foretell(), {"prediction": source}
        ),
        cases=[case],
        count=900,
    )


def long_context(setup: Setup) -> Any:
    """The benchmark's own prompts, run together and cut to 5,000 tokens, are the document."""
    text = [token for case in setup.documents for token in case.prompt[30:-5]]
    ask = setup.chat("Summarize the texts above in detail.")
    case = Case("long", [*text[: 5000 - len(ask)], *ask])
    servers = {
        f"llama.cpp at 5,000 {flags}".strip(): LlamaServer(setup.peers, "bf16", flags, context=5200)
        for flags in ("", llama_drafts(3, 0))
    }
    plain, drafted = (Contender(name, setup.start(each)) for name, each in servers.items())
    return _against_peer(setup, plain, drafted, cases=[case])


def recipes(setup: Setup) -> Any:
    """The four classic recipes: native, on the torch back end, and in transformers."""
    constant = {"num_assistant_tokens_schedule": "constant"}
    warm = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
    four = constant | {"num_assistant_tokens": 4, "assistant_confidence_threshold": 0}
    gated = constant | {"num_assistant_tokens": 15, "assistant_confidence_threshold": 0.5}
    theirs = {
        "sampling": {"assistant": four, "do_sample": True, **warm},
        "confidence": {"assistant": gated},
        "early exit": {"assistant_early_exit": 12, **four},
        "lookup": {"prompt_lookup_num_tokens": 3, "max_matching_ngram_size": 2},
    }
    reference = setup.transformers()
    contenders = [Contender("transformers, plain", reference)]
    for recipe, options in theirs.items():
        contenders.append(
            against(contenders[0].name, f"transformers, {recipe}", reference, options)
        )
    for backend in ("native", "torch"):
        small = {"model": SMALL, "backend": backend}
        ours = {
            "sampling": {"draft": [small | {"gamma": 4}], "verify": "rejection", **warm},
            "confidence": {"draft": [small | {"gamma": 15, "confidence": 0.5}]},
            "early exit": {"draft": [{"model": "self", "exit_layer": 12, "gamma": 4}]},
            "lookup": {"draft": [{"ngram": 2, "length": 3}]},
        }
        engine, plain = setup.foretell(backend=backend), f"{backend}, plain"
        contenders.append(Contender(plain, engine))
        contenders += [against(plain, f"{backend}, {r}", engine, o) for r, o in ours.items()]
    for contender in contenders:
        contender.plain = None if "sampling" in contender.name else contender.plain
    return setup.compare(*contenders, cases=setup.tuning[1:], count=40)


SUITES = (
    baseline,
    llama_cpp,
    openvino,
    transformers,
    drafts,
    large_draft,
    quantized,
    avx2,
    rewrite,
    long_context,
    recipes,
)

"""The drafting policy on a simulated clock, where a change of 1% shows.

The target replays its recorded greedy answers, and the draft is real. Passes advance the clock by
what they cost on each of some machines. Only rows on the answer's path have logits, so recycling
gains less here than it really does.
"""

import ast
import json
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import foretell
from benchmarks import models, prompts
from benchmarks.engines import SMALL
from benchmarks.page import Table
from benchmarks.worker import chat
from foretell.backends.native.logits import NativeLogits
from foretell.backends.native.model import NativeModel, new_processor
from foretell.core.prefixes import PrefixCache
from foretell.core.protocols import Step
from foretell.core.tree import Tree
from foretell.runtime.building import Target, ThreadPool
from foretell.runtime.engine import Engine
from foretell.runtime.sources import Source
from foretell.settings.spec import EngineConfig, ModelSpec

Text = tuple[int, ...]
Curve = dict[int, float]  # milliseconds by rows


class Machine(NamedTuple):
    target: Curve  # SmolLM2-1.7B in Q4_K_M; another model is scaled by its bytes
    draft: Curve  # SmolLM2-135M in q4, with the Python of a step


MACHINES = {
    "2 cores, AVX2": Machine(
        {1: 42, 2: 44, 3: 52, 4: 66, 6: 94, 8: 118, 12: 170, 192: 2150},
        {1: 5.2, 3: 6.5, 8: 11.5, 64: 66, 192: 190},
    ),
    "2 cores, AVX-512": Machine(
        {1: 31, 4: 35, 6: 45, 8: 59, 12: 80, 192: 1085}, {1: 3.9, 4: 4.5, 8: 6.3, 64: 36, 192: 105}
    ),
    "16 cores": Machine(  # an estimate, in which a pass's time buys 20 rows
        {1: 18, 12: 19, 20: 22, 32: 32, 192: 180}, {1: 2.5, 8: 2.7, 64: 7, 192: 19}
    ),
}
TARGET_BYTES = 1.08e9
OUTPUT_SHARE = 0.21  # of the draft's step
ATTENTION = {False: (0.08, 0.12), True: (0.17, 0.7)}  # see Simulated.forward
NOISE = 0.05  # of a timing
OPTIONS = {"temperature": 0, "chat_template_kwargs": {"enable_thinking": False}}
PROCESSOR = new_processor(1)


@dataclass
class Clock:
    now: float = 0.0
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def read(self) -> float:
        return self.now


@dataclass
class Cache:
    tokens: Text = ()
    pending: list[Text] = field(default_factory=list)  # each node's whole text
    nbytes = 1

    @property
    def length(self) -> int:
        return len(self.tokens)

    def keep(self, path: Sequence[int]) -> None:
        self.tokens, self.pending = self.pending[path[-1]] if path else self.tokens, []

    def reusable(self, length: int) -> int:
        return length

    def growth(self, length: int) -> int:
        return 0

    def checkpoint(self) -> None:
        pass

    def pin(self, lengths: Sequence[int]) -> None:
        pass

    def truncate(self, length: int) -> None:
        self.tokens, self.pending = self.tokens[:length], []

    def fork(self, length: int) -> "Cache":
        return Cache(self.tokens[:length])


@dataclass
class Simulated:
    """A model whose logits are a function of the text."""

    best: Callable[[Text], dict[int, float]]
    vocab_size: int
    context: int
    weight_bytes: int
    curve: Curve
    clock: Clock
    is_draft: bool
    backend, device, takes_trees, is_recurrent, cache_bytes = "native", "cpu", True, False, 0
    is_dense = True

    def free_memory(self) -> int:
        return 1 << 40

    def new_cache(self) -> Cache:
        return Cache()

    def forward(self, steps: Sequence[Step], taps: Sequence[int] = ()) -> list[NativeLogits]:
        """A thousand cached tokens add a share of one row's pass, or a share to each row."""
        (step,), (to_pass, to_row) = steps, ATTENTION[self.is_draft]
        rows, row = len(step.tree), self._milliseconds(192) / 192
        attention = max(to_pass * self._milliseconds(1), to_row * rows * row)
        milliseconds = self._milliseconds(rows) + step.cache.length / 1000 * attention
        values = self._run(step.cache, step.tree, step.scored)
        if step.shortlist is not None:
            panels = step.shortlist.reshape(-1, 32).any(1)
            values[:, ~panels.repeat(32)] = -np.inf
            milliseconds -= OUTPUT_SHARE * (1 - panels.mean()) * self._milliseconds(step.scored)
        self.clock.now += milliseconds / 1000 * self.clock.random.lognormal(0, NOISE)
        return [NativeLogits(PROCESSOR, values)]

    def _milliseconds(self, rows: int) -> float:
        scale = 1 if self.is_draft else self.weight_bytes / TARGET_BYTES
        return scale * np.interp(rows, list(self.curve), list(self.curve.values()))

    def _run(self, cache: Cache, tree: Tree, scored: int) -> np.ndarray:
        for token, parent in zip(tree.tokens, tree.parents, strict=True):
            cache.pending.append((*(cache.pending[parent] if parent >= 0 else cache.tokens), token))
        values = np.full((scored, self.vocab_size), -np.inf, np.float32)
        for row, text in zip(values, cache.pending[len(cache.pending) - scored :], strict=True):
            best = self.best(text)
            row[list(best)] = list(best.values())
        return values


class Remembered(dict[int, dict[int, float]]):
    """A real model's likeliest tokens after a text, each computed once."""

    def __init__(self, model: NativeModel) -> None:
        self._model, self._prefixes = model, PrefixCache(model.new_cache, 1 << 29)

    def __call__(self, text: Text) -> dict[int, float]:
        if (key := hash(text)) not in self:
            cache = self._prefixes.acquire(text[:-1])
            tree = Tree.chain(text[cache.length :])
            (row,) = self._model.forward([Step(cache, tree, 1)])[0].values
            cache.keep(range(len(tree)))
            self._prefixes.release(text, cache)
            self[key] = {int(t): float(row[t]) for t in np.argpartition(row, -32)[-32:]}
        return self[key]


class Replay:
    def __init__(self, recording: dict[str, Any], threads: int) -> None:
        self._answers, self._sizes = recording["answers"], recording["sizes"]
        self._source = Source.find(recording["model"])
        self._draft = Target.load(ModelSpec(SMALL, weights="q4"), ThreadPool(threads))
        self.remembered = Remembered(self._draft.model)
        self._known = {
            (*answer["prompt"], *answer["tokens"][:place]): {int(t): v for t, v in top.items()}
            for answer in self._answers
            for place, top in enumerate(answer["top"])
        }

    def seconds(self, machine: Machine, draft: Any) -> dict[str, float]:
        """Of decoding, by task, in an engine that starts knowing nothing."""
        clock, real, seconds = Clock(), self._draft.model, defaultdict(float)
        sizes = real.vocab_size, real.context, real.weight_bytes
        small = Simulated(self.remembered, *sizes, machine.draft, clock, True)
        big = Simulated(
            lambda t: self._known.get(t, {}), *self._sizes, machine.target, clock, False
        )
        with (
            mock.patch.object(time, "perf_counter", clock.read),
            mock.patch.object(Target, "load_draft", return_value=(small, self._draft.source)),
            Engine(EngineConfig(threads=1, prefix_bytes=0)) as engine,
        ):
            model = engine.add(Target(ModelSpec(draft=draft), self._source, big, engine.pool))
            for answer in self._answers:
                result = model.generate(
                    answer["messages"], OPTIONS | {"max_tokens": answer["most"]}
                )
                for task in ("All", answer["task"]):
                    seconds[task] += result.stats.decode_seconds
        return seconds


def replay(flags: Namespace) -> Iterator[Table]:
    """The policy on a simulated clock, with each change of --vary. Records --answers if need be."""
    if not flags.answers.exists():
        flags.answers.write_text(json.dumps(_record(flags)))
    own, rows = Replay(json.loads(flags.answers.read_text()), flags.threads), []
    for name, machine in MACHINES.items():
        plain = own.seconds(machine, None)
        for change in ("", *flags.vary):
            with _changed(change):
                drafted = own.seconds(machine, flags.draft or [SMALL, "lookup"])
            gains = {task: f"{plain[task] / drafted[task]:.3f}x" for task in plain}
            rows.append({"Machine": name, "Change": change} | gains)
            yield Table("replay", rows, is_published=False, machine="a simulated clock")


def _changed(change: str) -> AbstractContextManager[Any]:
    """Such as `core.tuning.PAYBACK=2`."""
    place, _, value = change.partition("=")
    return mock.patch(f"foretell.{place}", ast.literal_eval(value)) if change else nullcontext()


def _record(flags: Namespace) -> dict[str, Any]:
    """From the end of each task, so that these are not the prompts that are timed."""
    (model,), by_task = models.chosen(flags, "1.7B-Q4_K_M"), prompts.questions(flags)
    cases = [(task, chat(by_task[task][-1 - n])) for n in range(flags.per_task) for task in by_task]
    options = OPTIONS | {"max_tokens": flags.max_tokens, "top_logprobs": 6}
    with foretell.load(**model.arguments, draft=None) as llm:
        results = llm.generate_many([messages for _, messages in cases], **options)
        answers = [
            {"task": task, "messages": messages, "most": flags.max_tokens}
            | {"prompt": llm._model.request(messages, options).prompt}
            | {"tokens": result.tokens, "top": result.top_logprobs}
            for (task, messages), result in zip(cases, results, strict=True)
        ]
        target = llm._model.target.model
    sizes = target.vocab_size, target.context, target.weight_bytes
    return {"model": model.arguments["model"], "sizes": sizes, "answers": answers}

"""The drafting policy on a simulated clock, where a change of 1% shows.

    python replay.py record ANSWERS.json PROMPTS.jsonl --model MODEL
    python replay.py run ANSWERS.json

The target replays its recorded greedy answers, and the draft is real. Passes advance the clock by
what they cost on two measured machines. Only rows on the answer's path have logits, so recycling
gains less here than it really does.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from engines import SMALL, TARGET

import foretell
from foretell.backends.native.logits import NativeLogits
from foretell.backends.native.model import new_processor
from foretell.bench.cases import load_cases, spread
from foretell.core.prefixes import PrefixCache
from foretell.core.protocols import Step
from foretell.core.tree import Tree
from foretell.runtime.models import Models, Placement, Source
from foretell.runtime.runtime import EngineConfig, Runtime

# Milliseconds by rows, of SmolLM2-1.7B in bf16 and of SmolLM2-135M in int8.
MACHINES = {
    "Zen 3": (
        {1: 100, 4: 108, 6: 138, 7: 172, 8: 183, 12: 250, 16: 345, 24: 455, 192: 3600},
        {1: 5.5, 2: 6.3, 4: 8.5, 8: 14, 64: 80, 192: 255},
    ),
    "Zen 5": (
        {1: 59, 4: 60, 8: 63, 12: 75, 13: 92, 16: 100, 24: 135, 192: 1000},
        {1: 3.8, 4: 4.2, 8: 5.2, 64: 20, 192: 56},
    ),
}
TARGET_BYTES, DRAFT_BYTES = 3.42e9, 0.143e9  # of those two; other models are scaled by theirs
NOISE = 0.05  # of a timing
PROCESSOR = new_processor(1)
CLOCK = SimpleNamespace(now=0.0, random=np.random.default_rng(0), machine="")


@dataclass
class Cache:
    tokens: tuple[int, ...] = ()
    pending: list[tuple[int, ...]] = field(default_factory=list)  # each node's whole text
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

    def truncate(self, length: int) -> None:
        self.tokens, self.pending = self.tokens[:length], []

    def fork(self, length: int) -> "Cache":
        return Cache(self.tokens[:length])


@dataclass
class Simulated:
    """A model whose logits are a function of the text."""

    best: Callable[[tuple[int, ...]], dict[int, float]]
    vocab_size: int
    context: int
    weight_bytes: int
    is_draft: bool
    backend, device, takes_trees, is_recurrent, cache_bytes = "native", "cpu", True, False, 0

    def free_memory(self) -> int:
        return 1 << 40

    def new_cache(self) -> Cache:
        return Cache()

    def forward(self, steps: Sequence[Step], taps: Sequence[int] = ()) -> list[NativeLogits]:
        curve = MACHINES[CLOCK.machine][self.is_draft]
        rows = sum(len(step.tree) for step in steps)
        scale = self.weight_bytes / (DRAFT_BYTES if self.is_draft else TARGET_BYTES)
        milliseconds = np.interp(rows, list(curve), list(curve.values())) * scale
        CLOCK.now += milliseconds / 1000 * CLOCK.random.lognormal(0, NOISE)
        return [self._run(*step) for step in steps]

    def _run(self, cache: Cache, tree: Tree, scored: int) -> NativeLogits:
        for token, parent in zip(tree.tokens, tree.parents, strict=True):
            cache.pending.append((*(cache.pending[parent] if parent >= 0 else cache.tokens), token))
        values = np.full((scored, self.vocab_size), -np.inf, np.float32)
        for row, text in zip(values, cache.pending[len(cache.pending) - scored :], strict=True):
            best = self.best(text)
            row[list(best)] = list(best.values())
        return NativeLogits(PROCESSOR, values)


def remembering(model: Any) -> Callable[[tuple[int, ...]], dict[int, float]]:
    """The real model's likeliest tokens after a text, each computed once."""
    known, prefixes = {}, PrefixCache(model.new_cache, 1 << 29)

    def best(text: tuple[int, ...]) -> dict[int, float]:
        if (key := hash(text)) not in known:
            cache = prefixes.acquire(text[:-1])
            tree = Tree.chain(text[cache.length :])
            (row,) = model.forward([Step(cache, tree, 1)])[0].values
            cache.keep(range(len(tree)))
            prefixes.release(text, cache)
            known[key] = {int(t): float(row[t]) for t in np.argpartition(row, -48)[-48:]}
        return known[key]

    return best


class Replay(Models):
    def __init__(self, recording: dict[str, Any]) -> None:
        self.answers, self.drafts = recording["answers"], {}
        self.source, self._threads, self._compiled = Source.find(recording["model"]), 2, False
        self._release_helpers = lambda: None
        known = {
            (*answer["prompt"], *answer["tokens"][:place]): {int(t): v for t, v in top.items()}
            for answer in self.answers
            for place, top in enumerate(answer["top"])
        }
        self.target = Simulated(lambda text: known.get(text, {}), *recording["sizes"], False)

    def _load(self, source: Source, placement: Placement, *arguments: Any, **options: Any) -> Any:
        if source.name not in self.drafts:
            real = super()._load(source, placement, *arguments, **options)
            sizes = real.vocab_size, real.context, real.weight_bytes
            self.drafts[source.name] = Simulated(remembering(real), *sizes, True)
        return self.drafts[source.name]

    def run(self, machine: str, draft: Any, max_tokens: int | None = None) -> list[Any]:
        """Each answer's stats, from a runtime that starts knowing nothing."""
        CLOCK.machine, CLOCK.random = machine, np.random.default_rng(0)
        real, time.perf_counter = time.perf_counter, lambda: CLOCK.now
        runtime, stats = Runtime(self, draft, None, EngineConfig(cache_bytes=0)), []
        for answer in self.answers:
            options = {"temperature": 0, "max_tokens": min(max_tokens or 999, len(answer["top"]))}
            options["chat_template_kwargs"] = answer["variables"]
            (result,) = runtime.generate([answer["messages"]], options)
            stats.append(result.stats)
        runtime.scheduler.close()
        time.perf_counter = real
        return stats


def gains(plain: Sequence[Any], drafted: Sequence[Any]) -> str:
    own, base = ([s.prefill_seconds + s.decode_seconds for s in each] for each in (drafted, plain))
    decode = sum(s.decode_seconds for s in plain) / sum(s.decode_seconds for s in drafted)
    worst = max(ours / theirs for ours, theirs in zip(own, base, strict=True))
    return (
        f"decode {decode:.3f}x, request {sum(base) / sum(own):.3f}x, slowest {worst - 1:+.1%}, "
        f"{statistics.mean(s.tokens_per_pass or 1 for s in drafted):.2f} tokens a pass"
    )


def record(arguments: argparse.Namespace) -> None:
    """From the end of the file, so that these are not the prompts that are benchmarked."""
    rows = spread(load_cases(arguments.prompts, None)[::-1], arguments.limit)
    chats = [[{"role": "user", "content": row.content}] for row in rows]
    variables = {"enable_thinking": False}
    options = {"temperature": 0, "top_logprobs": 6, "chat_template_kwargs": variables}
    with foretell.load(arguments.model, draft=None) as llm:
        results = llm.generate_many(chats, max_tokens=arguments.max_tokens, **options)
        target, requests = llm._runtime.models.target, llm._runtime.requests
        answers = [
            {
                "messages": chat,
                "variables": variables,
                "prompt": requests.build(chat, options).prompt,
                "tokens": result.tokens,
                "top": result.top_logprobs,
            }
            for chat, result in zip(chats, results, strict=True)
        ]
    sizes = target.vocab_size, target.context, target.weight_bytes
    recording = {"model": arguments.model, "sizes": sizes, "answers": answers}
    arguments.answers.write_text(json.dumps(recording))


def run(arguments: argparse.Namespace) -> None:
    replay = Replay(json.loads(arguments.answers.read_text()))
    for machine in MACHINES:
        plain = replay.run(machine, None, arguments.max_tokens)
        for draft in (["lookup"], [arguments.draft, "lookup"]):
            drafted = replay.run(machine, draft, arguments.max_tokens)
            print(f"{machine}, {'+'.join(draft)}: {gains(plain, drafted)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "run"])
    parser.add_argument("answers", type=Path)
    parser.add_argument("prompts", type=Path, nargs="?")
    parser.add_argument("--model", default=TARGET)
    parser.add_argument("--draft", default=SMALL)
    parser.add_argument("--limit", type=int, default=16)
    parser.add_argument("--max-tokens", type=int, default=96)
    parsed = parser.parse_args()
    (record if parsed.action == "record" else run)(parsed)

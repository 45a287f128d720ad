"""One loaded model: a JSON call on each line in, and its result on each line out.

A baseline's Python runs this file too, so it imports nothing from its folder, and of Foretell's
private names only those of a pass.
"""

import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from random import Random
from typing import Any, NamedTuple
from unittest import mock

import foretell
from foretell.backends.native.model import NativeModel
from foretell.core.protocols import Step
from foretell.core.tree import Tree

CHUNK = 128  # rows with which a cache is filled
WIDEST_TREE = 32  # more rows are a chunk of a prompt, of which only the last needs logits


class Pass(NamedTuple):
    model: Any
    rows: int
    shortlist: Any
    start: float
    end: float


@contextmanager
def recorded(kind: type) -> Iterator[list[Pass]]:
    """The passes that models of this class run meanwhile."""
    passes, forward = [], kind.forward

    def timed(model: Any, steps: Sequence[Step], *rest: Any, **named: Any) -> Any:
        start, outputs = time.perf_counter(), forward(model, steps, *rest, **named)
        rows = sum(len(step.tree) for step in steps)
        shortlist = getattr(steps[0], "shortlist", None)
        passes.append(Pass(model, rows, shortlist, start, time.perf_counter()))
        return outputs

    with mock.patch.object(kind, "forward", timed):
        yield passes


def bytes_read(model: NativeModel, shortlist: Any) -> float:
    """Of weights. The output layer is read in panels of 32 tokens."""
    output = model.weights.matrices[model.weights.description.head].nbytes
    skipped = 0 if shortlist is None else 1 - shortlist.reshape(-1, 32).any(1).mean()
    return model.weight_bytes - skipped * output


def binary_tree(tokens: Sequence[int]) -> Tree:
    return Tree(tuple(tokens), tuple((node - 1) // 2 for node in range(len(tokens))))


def chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


class Worker:
    def __init__(self, **arguments: Any) -> None:
        self._llm = foretell.load(backend="native", **arguments)
        self._caches: dict[int, Any] = {}  # by length

    def drafters(self) -> str:
        return self._llm.draft

    def render(self, text: str) -> list[int]:
        settings = {"add_generation_prompt": True, "enable_thinking": False}
        return self._llm.tokenizer.apply_chat_template(chat(text), **settings)["input_ids"]

    def encode(self, text: str) -> list[int]:
        return self._llm.tokenizer.encode(text, verbose=False)

    def decode(self, tokens: list[int]) -> str:
        return self._llm.tokenizer.decode(tokens, skip_special_tokens=True)

    def score(self, prompt: list[int], continuation: list[int]) -> list[float]:
        return self._llm.score(prompt, continuation)

    def answer(self, text: str, count: int, temperature: float = 0) -> dict[str, Any]:
        """The fields of an `Answer`."""
        options = {"temperature": temperature, "seed": sum(text.encode())}
        options["chat_template_kwargs"] = {"enable_thinking": False}
        start, arrivals = time.perf_counter(), []  # of each token
        for piece in self._llm.stream(chat(text), max_tokens=count, **options):
            arrivals += [time.perf_counter()] * len(piece.tokens)
        stats = piece.result.stats
        return {
            "output": piece.result.tokens,
            "read": stats.prompt_tokens - stats.cached_tokens,
            "prefill_seconds": arrivals[0] - start,
            "decoded": sum(arrival > arrivals[0] for arrival in arrivals),
            "decode_seconds": arrivals[-1] - arrivals[0],
            "tokens_per_pass": stats.tokens_per_pass or 1,
        }

    def with_disk(self, messages: list[Any], tools: list[Any], count: int) -> dict[str, Any]:
        """Times one answer, and the writing of its cache. This closes the model."""
        from foretell.core.disk_prefixes import DiskPrefixes

        spans, write = [], DiskPrefixes._write

        def timed(*arguments: Any) -> None:
            begin = time.perf_counter()
            write(*arguments)
            spans.append((begin, time.perf_counter()))

        options = {"temperature": 0, "think": False, "logprobs": True, "max_tokens": count}
        with mock.patch.object(DiskPrefixes, "_write", timed), self._llm as llm:
            start, arrivals = time.perf_counter(), []
            for piece in llm.stream(messages, tools=tools, **options):
                arrivals.append((time.perf_counter(), piece.result))
        (first, _), (last, result) = arrivals[0], arrivals[-1]
        return {
            "prompt_tokens": result.stats.prompt_tokens,
            "output": [result.tokens, result.logprobs],
            "first": first - start,
            "decoding": last - first,
            "writing": sum(end - begin for begin, end in spans),
            "overlap": sum(max(0, min(end, last) - max(begin, first)) for begin, end in spans),
        }

    def passes_of(self, text: str, count: int) -> list[dict[str, Any]]:
        """Every pass of one answer, the target's and the draft's, in order."""
        target = self._target
        with recorded(NativeModel) as passes:
            self.answer(text, count)
        return [
            {"is_draft": model is not target, "bytes": bytes_read(model, shortlist), "rows": rows}
            | {"start": start, "end": end}
            for model, rows, shortlist, start, end in passes
        ]

    def weight_bytes(self) -> int:
        return self._target.weight_bytes

    def bandwidth(self) -> float:
        """In bytes a second."""
        return self._target.weights.processor.bandwidth(512 << 20, 6)

    def fill_cache(self, length: int) -> int:
        """Returns the bytes that one row reads after so many tokens."""
        cache = self._caches[length] = self._target.new_cache()
        while count := min(CHUNK, length - cache.length):
            self._target.forward([Step(cache, Tree.chain(self._some(count, cache.length)), 0)])
            cache.keep(range(count))
        return self._target.weight_bytes + cache.nbytes

    def pass_seconds(self, length: int, rows: int, seed: int) -> float:
        cache, tokens = self._caches[length], self._some(rows, seed)
        if rows <= WIDEST_TREE:
            step = Step(cache, binary_tree(tokens), rows)
        else:
            step = Step(cache, Tree.chain(tokens), 1)
        start = time.perf_counter()
        self._target.forward([step])
        seconds = time.perf_counter() - start
        cache.truncate(length)
        return seconds

    @cached_property
    def _target(self) -> NativeModel:
        """Found by watching a request, which works however a version holds its models."""
        with recorded(NativeModel) as passes:
            self._llm.generate([1], max_tokens=1, draft=None)
        return passes[0].model

    def _some(self, count: int, seed: int) -> tuple[int, ...]:
        """Tokens of real text, since the choice of experts depends on them."""
        return tuple(Random(seed).choices(self.encode(__doc__), k=count))


def main() -> None:
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints goes to standard error
    worker = Worker(**json.loads(sys.argv[1]))
    for method, *arguments in map(json.loads, sys.stdin):
        print(json.dumps(getattr(worker, method)(*arguments)), file=results, flush=True)


if __name__ == "__main__":
    main()

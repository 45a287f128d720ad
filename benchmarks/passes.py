"""What a pass of the target costs by rows, against the memory bandwidth of the same minute.

With --baseline, another version of Foretell takes turns with this one, pass by pass.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from random import Random
from typing import Any

from engines import TARGET

from foretell.core.protocols import Step
from foretell.core.tree import Tree
from foretell.runtime.models import load_models

ROWS = (1, 4, 6, 8, 16, 192)
CHUNK = 128
WIDEST_TREE = 32  # more rows are a chunk of a prompt, of which only the last needs logits


class Passes:
    """Runs in a process of its own, with the version of Foretell that is timed."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        models = load_models(
            arguments.model, weights=arguments.weights, cache=arguments.cache, backend="native"
        )
        self._target, self._processor = models.target, models.processor
        self._caches = {length: self._target.new_cache() for length in arguments.contexts}
        text = " ".join(__doc__.split() * 20)  # real tokens, since experts depend on them
        self._tokens = models.source.tokenizer.encode(text, special=False)
        for length, cache in self._caches.items():
            while count := min(CHUNK, length - cache.length):
                self._target.forward([Step(cache, Tree.chain(self._some(count, cache.length)), 0)])
                cache.keep(range(count))

    def read_bytes(self, length: int) -> int:
        return self._target.weight_bytes + self._caches[length].nbytes

    def bandwidth(self) -> float:
        return self._processor.bandwidth(512 << 20, 6)

    def seconds(self, length: int, rows: int, seed: int) -> float:
        cache, tokens = self._caches[length], self._some(rows, seed)
        binary = Tree(tokens, tuple((node - 1) // 2 for node in range(rows)))
        step = (
            Step(cache, binary, rows) if rows <= WIDEST_TREE else Step(cache, Tree.chain(tokens), 1)
        )
        start = time.perf_counter()
        self._target.forward([step])
        seconds = time.perf_counter() - start
        cache.truncate(length)
        return seconds

    def _some(self, count: int, seed: int) -> tuple[int, ...]:
        return tuple(Random(seed).choices(self._tokens, k=count))


def ask(worker: subprocess.Popen[str], *call: object) -> Any:
    time.sleep(0.002)  # the other version's threads stop spinning
    print(json.dumps(call), file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def race(workers: list[subprocess.Popen[str]], arguments: argparse.Namespace) -> None:
    read = {n: [ask(each, "read_bytes", n) for each in workers] for n in arguments.contexts}
    timings, bandwidths = defaultdict(list), []
    for repeat in range(arguments.repeats):
        bandwidths.append(max(ask(each, "bandwidth") for each in workers))
        for length in arguments.contexts:
            for rows in arguments.rows:
                for each in workers[:: -1 if repeat % 2 else 1]:
                    timings[length, rows, each].append(ask(each, "seconds", length, rows, repeat))

    print(f"Memory bandwidth: {statistics.median(bandwidths) / 1e9:.1f} GB/s")
    for length, (size, *_) in read.items():
        print(f"After {length} tokens")
        one = timings[length, 1, workers[0]]
        for rows in arguments.rows:
            own, *others = (timings[length, rows, each] for each in workers)
            line = f"{rows:4} rows: {milliseconds(own)}, {ratio(own, one):5.2f} of one row's"
            print(
                line,
                *(f"baseline {milliseconds(s)}, {ratio(s, own):.2f}x" for s in others),
                sep="; ",
            )
        share = ratio([size / seconds for seconds in one], bandwidths)
        print(f"One row reads {size / 1e9:.2f} GB at {share:.0%} of the bandwidth")


def milliseconds(seconds: list[float]) -> str:
    return f"{statistics.median(seconds) * 1000:6.1f} ms"


def ratio(tops: list[float], bottoms: list[float]) -> float:
    """The median over the repeats, each of whose two figures were taken together."""
    return statistics.median(top / bottom for top, bottom in zip(tops, bottoms, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=TARGET)
    parser.add_argument("--weights")
    parser.add_argument("--cache")
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS, help="one must be 1")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--contexts", type=int, nargs="+", default=[128], help="they take turns")
    parser.add_argument("--baseline", help="a Python that has the other version installed")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        passes = Passes(arguments)
        for name, *values in map(json.loads, sys.stdin):
            print(json.dumps(getattr(passes, name)(*values)), flush=True)
        return
    with ExitStack() as stack:
        workers, pipes = [], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        for python in filter(None, (sys.executable, arguments.baseline)):
            worker = subprocess.Popen([python, *sys.argv, "--worker"], **pipes)
            workers.append(stack.enter_context(worker))
            ask(worker, "bandwidth")  # it loads, and tunes itself, with nothing else running
        race(workers, arguments)


if __name__ == "__main__":
    main()

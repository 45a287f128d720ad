"""What a pass of the target costs by rows, against the memory bandwidth of the same minute."""

import argparse
import statistics
import time

from engines import TARGET

from foretell.api.llm import load_models
from foretell.core.protocols import Step
from foretell.core.tree import Tree

ROWS = (1, 4, 8, 12, 16, 24)
CHUNK = 128

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default=TARGET)
parser.add_argument("--weights")
parser.add_argument("--contexts", type=int, nargs="+", default=[128], help="they take turns")
arguments = parser.parse_args()

models = load_models(arguments.model, weights=arguments.weights, backend="native")
target = models.target
caches = {length: target.new_cache() for length in arguments.contexts}
for length, cache in caches.items():
    while chunk := range(cache.length, min(length, cache.length + CHUNK)):
        target.forward([Step(cache, Tree.chain(chunk), 0)])
        cache.keep(range(len(chunk)))

timings, bandwidths = {(length, rows): [] for length in caches for rows in ROWS}, []
for _ in range(15):
    bandwidths.append(models.processor.bandwidth(512 << 20, 6))
    for (length, rows), own in timings.items():
        binary = Tree(tuple(range(rows)), tuple((node - 1) // 2 for node in range(rows)))
        start = time.perf_counter()
        target.forward([Step(caches[length], binary, rows)])
        own.append(time.perf_counter() - start)
        caches[length].truncate(length)

bandwidth = statistics.median(bandwidths)
for length, cache in caches.items():
    seconds = {rows: statistics.median(timings[length, rows]) for rows in ROWS}
    print(f"after {length} tokens, with a cache of {cache.nbytes / 1e9:.2f} GB")
    for rows in ROWS:
        print(f"{rows:3} rows: {seconds[rows] * 1000:6.1f} ms, {seconds[rows] / seconds[1]:.2f}x")
    speed = target.weight_bytes / seconds[1]
    print(f"{target.weight_bytes / 1e9:.2f} GB of weights at {speed / 1e9:.1f} GB/s, ", end="")
    print(f"{speed / bandwidth:.0%} of the {bandwidth / 1e9:.1f} GB/s measured")

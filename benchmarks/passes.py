"""What a pass of the target costs by rows, against the memory bandwidth of the same minute."""

import argparse
import statistics
import time

from engines import TARGET

from foretell.api.llm import load_models
from foretell.core.protocols import Step
from foretell.core.tree import Tree

ROWS = (1, 4, 8, 12, 16, 24)
CONTEXT = 128

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default=TARGET)
parser.add_argument("--weights")
arguments = parser.parse_args()

models = load_models(arguments.model, weights=arguments.weights, backend="native")
target, cache = models.target, models.target.new_cache()
target.forward([Step(cache, Tree.chain(range(CONTEXT)), 0)])
cache.keep(range(CONTEXT))

timings, bandwidths = {rows: [] for rows in ROWS}, []
for _ in range(15):
    bandwidths.append(models.processor.bandwidth(512 << 20, 6))
    for rows in ROWS:
        binary = Tree(tuple(range(rows)), tuple((node - 1) // 2 for node in range(rows)))
        start = time.perf_counter()
        target.forward([Step(cache, binary, rows)])
        timings[rows].append(time.perf_counter() - start)
        cache.truncate(CONTEXT)

seconds = {rows: statistics.median(each) for rows, each in timings.items()}
for rows in ROWS:
    print(f"{rows:3} rows: {seconds[rows] * 1000:6.1f} ms, {seconds[rows] / seconds[1]:.2f}x")
speed, bandwidth = target.weight_bytes / seconds[1], statistics.median(bandwidths)
print(f"{target.weight_bytes / 1e9:.2f} GB of weights at {speed / 1e9:.1f} GB/s, ", end="")
print(f"{speed / bandwidth:.0%} of the {bandwidth / 1e9:.1f} GB/s measured")

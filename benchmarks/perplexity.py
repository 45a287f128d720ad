"""What each weight format costs in perplexity, on the longest texts of a prompt file."""

import argparse
import math
import statistics
from pathlib import Path

from engines import TARGET

from foretell.api.llm import load_models
from foretell.bench.cases import load_cases
from foretell.core.protocols import Step
from foretell.core.tree import Tree

TEXTS, TOKENS = 8, 384

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompts", type=Path)
parser.add_argument("--model", default=TARGET)
arguments = parser.parse_args()
texts = sorted((row.content for row in load_cases(arguments.prompts, None)), key=len)[-TEXTS:]

for weights in (None, "int8", "int4"):
    models = load_models(arguments.model, weights=weights, backend="native")
    logprobs = []
    for text in texts:
        tokens = models.source.tokenizer.encode(text, special=True)[: TOKENS + 1]
        step = Step(models.target.new_cache(), Tree.chain(tokens[:-1]), len(tokens) - 1)
        (logits,) = models.target.forward([step])
        logprobs += [logits.logprobs(row, [token])[0] for row, token in enumerate(tokens[1:])]
    print(f"{weights or 'as stored'}: {math.exp(-statistics.mean(logprobs)):.3f}")

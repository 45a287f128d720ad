"""What each weight format costs in perplexity, on the longest texts of a prompt file.

The texts are joined and scored as llama-perplexity does: the second half of each chunk.
"""

import argparse
import math
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from engines import TARGET, THREADS

import foretell
from foretell.bench.cases import load_cases

CHUNK = 256  # tokens
TEXT_CHARACTERS = 1200  # of each, so that a few chunks cover many subjects


def ours(model: str, weights: str | None, cache: str | None, text: str, chunks: int) -> str:
    start = time.perf_counter()
    with foretell.load(model, weights=weights, cache=cache, draft=None, backend="native") as llm:
        seconds, logprobs = time.perf_counter() - start, []
        tokens = llm.tokenizer.encode(text, verbose=False)
        for at in range(0, chunks * CHUNK, CHUNK):
            middle = at + CHUNK // 2 + 1
            logprobs += llm.score(tokens[at:middle], tokens[middle : at + CHUNK])
        size = llm._runtime.models.target.weight_bytes / 1e9
    return f"{math.exp(-statistics.mean(logprobs)):.3f} ({size:.3f} GB, loaded in {seconds:.0f} s)"


def llama(peers: Path, model: str, text: str, chunks: int) -> str:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        print(text, file=file, flush=True)
        command = [peers / "llama.cpp/build/bin/llama-perplexity", "-m", model, "-f", file.name]
        command += ["-c", CHUNK, "--chunks", chunks, "-t", THREADS, "--no-escape"]
        ran = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    return re.findall(r"PPL = ([\d.]+)", ran.stdout + ran.stderr)[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--model", default=TARGET)
    parser.add_argument("--weights", nargs="+", default=["stored", "int8", "q4", "int4"])
    parser.add_argument("--cache")
    parser.add_argument("--chunks", type=int, default=12)
    parser.add_argument("--peers", type=Path, help="score a GGUF file with llama.cpp too")
    arguments = parser.parse_args()
    texts = sorted((row.content for row in load_cases(arguments.prompts, None)), key=len)
    joined = "\n\n".join(text[:TEXT_CHARACTERS] for text in texts[::-1][: 2 * arguments.chunks])
    for weights in arguments.weights:
        figure = ours(
            arguments.model,
            None if weights == "stored" else weights,
            arguments.cache,
            joined,
            arguments.chunks,
        )
        print(f"{weights}: {figure}", flush=True)
    if arguments.peers:
        print(f"llama.cpp: {llama(arguments.peers, arguments.model, joined, arguments.chunks)}")

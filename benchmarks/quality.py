"""Suites that measure how near to the model's own numbers Foretell's are. Nothing is timed."""

import math
import re
import statistics
import subprocess
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

import foretell
from benchmarks import models, peers, prompts
from benchmarks.engines import Foretell
from benchmarks.models import Model
from benchmarks.page import Table

CHUNK = 256  # tokens
TEXT_CHARACTERS = 1200  # of each text, so that a few chunks cover many subjects
FORMATS = ("weights=bf16", "cache=int8", "weights=int8", "weights=q4", "weights=int4")
ACCURACY_TOKENS = 32  # after each of two prompts
ACCURACY_MODELS = (
    "HuggingFaceTB/SmolLM3-3B",
    "ibm-granite/granite-3.3-2b-instruct",
    "allenai/OLMo-2-0425-1B-Instruct",
    "openai-community/gpt2",
)


def perplexity(flags: Namespace) -> Iterator[Table]:
    """Of GGUF files, beside llama.cpp's and the baseline's."""
    chunks = flags.chunks or 24
    scorer = None if flags.no_peers else peers.llama_program(flags, "llama-perplexity")
    for model in models.chosen(flags, "1.7B-Q4_K_M", "3B-Q4_K_M", "granite-Q4_K_M"):
        text = _text(flags, chunks)
        with model.load(draft=None) as engine:
            own = _perplexity(engine, text, chunks)
        row = {"Model": model.label, "Foretell": f"{own:.3f}", "llama.cpp": ""}
        yield Table("perplexity", [row], f"{chunks} chunks.")
        if flags.baseline:
            with model.load(flags.baseline, draft=None) as engine:
                old = _perplexity(engine, text, chunks)
            change = {"Model": model.label, "Its": f"{old:.3f}", "Ours": f"{own / old - 1:+.2%}"}
            yield Table("perplexity against the baseline", [change], is_published=False)
        if model.file and scorer:
            row["llama.cpp"] = _llama_perplexity([scorer, "-t", flags.threads], model, text, chunks)
            yield Table("perplexity", [row], f"{chunks} chunks.")


def formats(flags: Namespace) -> Iterator[Table]:
    """What each format of weights and cache costs in perplexity."""
    chunks = flags.chunks or 8
    for model in models.chosen(flags, *(f"1.7B,{each}" for each in FORMATS)):
        with model.load(draft=None) as engine:
            own = _perplexity(engine, _text(flags, chunks), chunks)
            size = engine.call("weight_bytes")
        row = {"Model": model.label, "GB": f"{size / 1e9:.2f}", "Perplexity": f"{own:.3f}"}
        yield Table("formats", [row], f"{chunks} chunks.")


def accuracy(flags: Namespace) -> Iterator[Table]:
    """The error in log-probabilities against transformers' float32, beside that of its bf16."""
    options = {"max_tokens": ACCURACY_TOKENS, "temperature": 0, "ignore_eos": True}
    for model in models.chosen(flags, *ACCURACY_MODELS):
        texts, own = [], []
        with foretell.load(
            **{"weights": "bf16"} | model.arguments, draft=None, device="cpu"
        ) as llm:
            for case in prompts.built_in("explain", "write"):
                prompt = llm.tokenizer.encode(f"Question: {case.text}\nAnswer:")
                result = llm.generate(prompt, logprobs=True, **options)
                texts.append((prompt, result.tokens))
                own += result.logprobs
        name = model.arguments["model"]
        exact, rounded = (_reference(name, dtype, texts) for dtype in ("float32", "bfloat16"))
        errors = [f"{np.abs(exact - other).mean():.4f}" for other in (own, rounded)]
        row = {"Model, in bf16": model.label, "Foretell": errors[0], "transformers": errors[1]}
        yield Table("accuracy", [row])


def _text(flags: Namespace, chunks: int) -> str:
    longest = sorted(chain(*prompts.questions(flags).values()), key=len)[::-1]
    return "\n\n".join(text[:TEXT_CHARACTERS] for text in longest[: 2 * chunks])


def _perplexity(engine: Foretell, text: str, chunks: int) -> float:
    """As llama-perplexity scores a text: the second half of each chunk."""
    tokens, logprobs = engine.call("encode", text), []
    if len(tokens) < chunks * CHUNK:
        raise ValueError(f"the prompts give {len(tokens)} tokens, too few for {chunks} chunks")
    for start in range(0, chunks * CHUNK, CHUNK):
        middle = start + CHUNK // 2 + 1
        logprobs += engine.call("score", tokens[start:middle], tokens[middle : start + CHUNK])
        value = math.exp(-statistics.mean(logprobs))
        print(f"  {value:.3f} after {start // CHUNK + 1} of {chunks} chunks")
    return value


def _llama_perplexity(command: Sequence[object], model: Model, text: str, chunks: int) -> str:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        print(text, file=file, flush=True)
        words = [*command, "-m", model.file, "-f", file.name, "-c", CHUNK, "--chunks", chunks]
        words = [*map(str, words), "--no-escape"]
        ran = subprocess.run(words, capture_output=True, text=True, check=True)
    return f"{float(re.findall(r'PPL = ([0-9.]+)', ran.stdout + ran.stderr)[0]):.3f}"


def _reference(name: str, dtype: str, texts: Sequence[tuple[list[int], list[int]]]) -> np.ndarray:
    import torch
    from transformers import AutoModelForCausalLM

    model, logprobs = AutoModelForCausalLM.from_pretrained(name, dtype=dtype), []
    for prompt, answer in texts:
        with torch.no_grad():
            logits = model(torch.tensor([prompt + answer[:-1]])).logits[0, -len(answer) :]
        logprobs += logits.float().log_softmax(-1)[range(len(answer)), answer].tolist()
    return np.array(logprobs)

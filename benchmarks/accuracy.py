"""How far log-probabilities lie from transformers' float32, beside transformers' own bf16."""

import argparse

import numpy as np
import torch
import transformers

import foretell
from foretell.bench.cases import load_cases

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs="+")
parser.add_argument("--prompts", type=int, default=2, help="of the built-in ones")
parser.add_argument("--max-tokens", type=int, default=32)
arguments = parser.parse_args()


def reference(
    name: str, dtype: torch.dtype, texts: list[tuple[list[int], list[int]]]
) -> np.ndarray:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    logprobs = []
    for prompt, answer in texts:
        with torch.no_grad():
            logits = model(torch.tensor([prompt + answer[:-1]])).logits[0, -len(answer) :]
        logprobs += logits.float().log_softmax(-1)[range(len(answer)), answer].tolist()
    return np.array(logprobs)


for name in arguments.models:
    texts, own = [], []
    with foretell.load(name, draft=None, weights="bf16", backend="native") as llm:
        for row in load_cases(None, arguments.prompts):
            prompt = llm.tokenizer.encode(f"Question: {row.content}\nAnswer:")
            options = {"temperature": 0, "ignore_eos": True, "logprobs": True}
            result = llm.generate(prompt, max_tokens=arguments.max_tokens, **options)
            texts.append((prompt, result.tokens))
            own += result.logprobs
    exact, rounded = (reference(name, dtype, texts) for dtype in (torch.float32, torch.bfloat16))
    errors = [np.abs(exact - other).mean() for other in (own, rounded)]
    print(f"{name}: mean error {errors[0]:.4f}, against {errors[1]:.4f} in transformers' bf16")

"""Downloads small public models."""

import numpy as np
import pytest
import torch
import transformers

import foretell
from foretell import DraftModel, Lookup

import tiny

pytestmark = pytest.mark.slow
QUESTIONS = ["Why is the sea salty?", "Write a Python function that reverses a string."]
STORY = "The cat sat on the mat. The dog sat on the log. The cat saw the dog, and the dog saw"


def pretrained(name, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def test_bf16_is_no_further_from_float32_than_transformers_own_bf16(instruction_set, published):
    published(tiny.SMOL)
    exact, rounded = pretrained(tiny.SMOL), pretrained(tiny.SMOL, torch.bfloat16)
    own, theirs = [], []
    with foretell.load(tiny.SMOL, device="cpu") as llm:
        for question in QUESTIONS:
            chat = [{"role": "user", "content": question}]
            prompt = llm.tokenizer.apply_chat_template(chat, add_generation_prompt=True)[
                "input_ids"
            ]
            result = llm.generate(chat, max_tokens=40, logprobs=True)

            def logprobs(model, tokens=result.tokens, prompt=prompt):
                logits = tiny.reference_logits(model, prompt + tokens)[len(prompt) - 1 : -1]
                return torch.tensor(logits).log_softmax(-1).numpy()[range(len(tokens)), tokens]

            own += list(abs(logprobs(exact) - result.logprobs))
            theirs += list(abs(logprobs(exact) - logprobs(rounded)))
    print(f"mean error {np.mean(own):.4f}, against {np.mean(theirs):.4f} in transformers")
    assert np.mean(own) <= min(np.mean(theirs), 0.015)


@pytest.mark.parametrize(
    ("target", "small", "backend"),
    [
        ("openai-community/gpt2", "distilbert/distilgpt2", "torch"),
        ("openai-community/gpt2", "distilbert/distilgpt2", "native"),
        ("HuggingFaceTB/SmolLM2-360M-Instruct", tiny.SMOL, "native"),
    ],
)
def test_each_recipe_gives_the_greedy_text_of_transformers(target, small, backend, published):
    published(target)
    published(small)
    recipes = [
        {"draft": DraftModel(small, gamma=4), "verify": "rejection"},
        {"draft": DraftModel(small, gamma=15, confidence=0.5)},
        {"draft": DraftModel("self", skip_layers=[5, 7, 9], gamma=4)},
        {"draft": Lookup(ngram=2, length=3)},
    ]
    with foretell.load(target, weights="f32", backend=backend, device="cpu", draft=None) as llm:
        expected = tiny.reference_tokens(pretrained(target), llm.tokenizer.encode(STORY), 32)
        for recipe in recipes:
            result = llm.generate(STORY, max_tokens=32, **recipe)
            assert result.tokens == expected
            tiny.assert_speculated(result)

"""Sizes here are those of the published configs. No name says what a model is."""

from types import SimpleNamespace

import pytest
import transformers

from foretell.checkpoints.checkpoint import Checkpoint
from foretell.checkpoints.folder import Folder
from foretell.runtime.siblings import GENERAL, candidates
from foretell.text.tokenizer import Tokenizer

import tiny

QWEN, LLAMA3 = 151_643, 128_000
FIELDS = (
    "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "vocab_size",
)  # fmt: skip
QWEN_1_5B = ("qwen2", 1536, 8960, 28, 12, 2, 128, 151_936)
QWEN3_1_7B = ("qwen3", 2048, 6144, 28, 16, 8, 128, 151_936)
QWEN3_0_6B = ("qwen3", 1024, 3072, 28, 16, 8, 128, 151_936)
LLAMA_3B = ("llama", 3072, 8192, 28, 24, 8, 128, 128_256)
LLAMA_1B = ("llama", 2048, 8192, 16, 32, 8, 64, 128_256)
SMOLLM3 = ("smollm3", 2048, 11008, 36, 16, 4, 128, 128_256)


def chosen(shape, vocabulary, eos="<|im_end|>", added=("<tool_call>",), name="my-model"):
    config = transformers.AutoConfig.for_model(
        shape[0], **dict(zip(FIELDS, shape[1:], strict=True))
    )
    inner = SimpleNamespace(vocab_size=vocabulary, eos_token=eos, get_added_vocab=lambda: added)
    tokenizer = SimpleNamespace(inner=inner, has_chat_template=True)
    return [each.name for each in candidates(name, config, tokenizer)]


@pytest.mark.parametrize(
    ("arguments", "settings", "sibling"),
    [
        ((QWEN_1_5B, QWEN), {}, "Qwen/Qwen2.5-0.5B-Instruct"),
        ((QWEN_1_5B, QWEN), {"eos": "<|endoftext|>"}, "Qwen/Qwen2.5-0.5B"),
        ((QWEN_1_5B, QWEN), {"added": ()}, "Qwen/Qwen2-0.5B-Instruct"),
        ((QWEN_1_5B, QWEN), {"name": "a/Coder-tuned"}, "Qwen/Qwen2.5-Coder-0.5B-Instruct"),
        ((QWEN3_1_7B, QWEN), {}, "Qwen/Qwen3-0.6B"),
        ((LLAMA_3B, LLAMA3), {}, "unsloth/Llama-3.2-1B-Instruct"),
    ],
)
def test_a_sibling_comes_before_the_general_draft(arguments, settings, sibling):
    assert chosen(*arguments, **settings) == [sibling, GENERAL.name]


def test_without_a_smaller_sibling_the_size_decides():
    assert chosen(SMOLLM3, LLAMA3) == chosen(LLAMA_1B, LLAMA3) == [GENERAL.name]
    assert chosen(QWEN_1_5B, 99) == [GENERAL.name]
    assert chosen(QWEN3_0_6B, QWEN) == []


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("HuggingFaceTB/SmolLM2-360M-Instruct", [tiny.SMOL]),
        ("HuggingFaceTB/SmolLM2-1.7B-Instruct", [tiny.SMOL]),
        (tiny.SMOL, []),
        ("openai-community/gpt2", []),
    ],
)
def test_a_renamed_copy_of_a_real_model(name, expected, published):
    folder = Folder("copy", Folder.find(published(name, weights=False)).path, None)
    found = candidates("copy", Checkpoint(folder).config, Tokenizer.load(folder))
    assert [each.name for each in found] == expected

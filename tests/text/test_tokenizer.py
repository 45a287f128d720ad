"""Tokenizers as they are published."""

import json
import shutil
from pathlib import Path

import mistral_common
import pytest
import sentencepiece

from foretell.checkpoints.folder import Folder
from foretell.runtime.sources import Source

import tiny

CHAT = [{"role": "user", "content": "one two 日本"}]


@pytest.fixture
def folder(target, tmp_path):
    return Path(shutil.copytree(target, tmp_path / "model"))


def round_trip(source):
    tokenizer = source.tokenizer
    return tokenizer.decode(tokenizer.encode(tokenizer.render_chat(CHAT, {}), special=False))


def test_the_class_follows_the_models_name_as_in_autotokenizer(folder):
    """DeepSeek's distills declare a class that would rewrite their tokenizer."""
    tiny.edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    source = Source.find(Folder("deepseek-ai/DeepSeek-R1-Distill-Llama-8B", folder, None))
    assert source.origin.reference_config.name_or_path == source.name
    assert round_trip(source) == "[user]one two 日本[assistant]"


def test_only_a_sentencepiece_model(folder):
    (folder / "tokenizer.json").unlink()
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([tiny.TEXT] * 9),
            model_writer=file,
            model_type="bpe",
            vocab_size=tiny.VOCAB + 6,
            byte_fallback=True,
            minloglevel=2,
        )
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    source = Source.find(folder)
    assert round_trip(source) == "[user]one two 日本[assistant]"
    theirs = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    assert source.tokenizer.encode("one two 日本", special=False) == theirs.encode("one two 日本")


def test_a_mistral_model_keeps_its_template_when_mistral_common_is_installed(folder):
    tiny.edit_json(folder / "config.json", model_type="mistral")
    tekken = min(Path(mistral_common.__file__).parent.glob("data/tekken*.json"))
    (folder / "tekken.json").symlink_to(tekken)
    assert round_trip(Source.find(folder)) == "[user]one two 日本[assistant]"


def test_a_template_that_only_a_processor_saved(folder):
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    assert round_trip(Source.find(folder)) == "[user]one two 日本[assistant]"

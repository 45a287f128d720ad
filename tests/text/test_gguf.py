import io
import json

import numpy as np
import pytest
import sentencepiece

from foretell.checkpoints.folder import Folder
from foretell.text import gguf
from foretell.text.tokenizer import Tokenizer

import tiny

TEXT = "def f(x):\n\treturn  x**2 + 1234567   # it's naïve 🦜👩‍🚀\r\n 日本語 Привет, नमस्ते مرحبا  "


def test_a_byte_level_vocabulary_gives_the_original_ids(published):
    name = published("HuggingFaceTB/SmolLM2-135M", weights=False)
    original = Tokenizer.load(Folder.find(name)).inner
    merges = json.loads(original.backend_tokenizer.to_str())["model"]["merges"]
    tokens = original.convert_ids_to_tokens(range(len(original)))
    types = np.array(
        [3 if token in original.added_tokens_decoder else 1 for token in range(len(tokens))]
    )
    fields = {"model": "gpt2", "pre": "smollm", "tokens": tokens, "token_type": types}
    own = gguf.build("smol", fields | {"merges": map(" ".join, merges)})
    text = f"<|im_start|>{TEXT}<|im_end|>"
    assert own.encode(text) == original.encode(text)
    assert own.decode(own.encode(text), skip_special_tokens=True) == TEXT


@pytest.mark.parametrize("starts", [True, False, None])
@pytest.mark.parametrize("spaced", [True, False, None])
def test_a_sentencepiece_vocabulary_gives_the_original_ids(spaced, starts):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT[:40], tiny.TEXT, tiny.TEMPLATE] * 9),
        model_writer=model,
        model_type="bpe",
        vocab_size=380,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=spaced is not False,
        user_defined_symbols=["<tag>"],
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(len(original))
    types = np.array([2, 3, 3, 4, *(6 if original.is_byte(each) else 1 for each in ids[4:])])
    fields = {"model": "llama", "tokens": map(original.id_to_piece, ids), "token_type": types}
    fields |= {"scores": np.array([*map(original.get_score, ids)]), "bos_token_id": 1}
    fields |= {
        k: v for k, v in [("add_space_prefix", spaced), ("add_bos_token", starts)] if v is not None
    }
    own = gguf.build("pieces", fields)
    for text in (TEXT, "  " + tiny.TEXT, "one<tag>"):
        assert own.encode(text) == original.encode(text, add_bos=starts is not False)
        assert own.decode(own.encode(text), skip_special_tokens=True) == text

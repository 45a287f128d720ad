"""The tokens that end, start and mark a turn in a GGUF file, whatever its metadata says."""

import numpy as np
import pytest

import foretell
from foretell.checkpoints.gguf.tokens import CONTROL, NORMAL, UNUSED, USER_DEFINED, Tokens

import ggufs
import tiny

CHAT = [{"role": "user", "content": "hi"}]
SPARE = 258  # the first token that the tiny vocabulary leaves free


def tokens_of(types, template="", **fields):
    fields = {
        "model": "gpt2",
        "tokens": [*types],
        "token_type": np.array([*types.values()]),
        **fields,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    return Tokens(metadata | {"tokenizer.chat_template": template})


@pytest.fixture
def load(reference, tmp_path):
    def with_tokens(types, template=tiny.TEMPLATE, **fields):
        fields["tokens"] = [*tiny.tokenizer().convert_ids_to_tokens(range(SPARE)), *types]
        fields["token_type"] = [*[NORMAL] * 256, CONTROL, CONTROL, *types.values()]
        metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
        metadata["tokenizer.chat_template"] = template
        ggufs.save(reference, tmp_path / "m.gguf", metadata=metadata)
        return foretell.load(tmp_path / "m.gguf", draft=None)

    return with_tokens


@pytest.mark.parametrize("type", [NORMAL, CONTROL, USER_DEFINED, UNUSED])
def test_an_end_token_that_the_file_does_not_name_ends_the_text(load, type):
    with load({"<|eom_id|>": type}) as llm:
        for prompt in (CHAT, "a"):
            result = llm.generate(prompt, max_tokens=5, logit_bias={SPARE: 100})
            assert (result.tokens, result.text, result.finish_reason) == ([SPARE], "", "stop")


@pytest.mark.parametrize(
    ("types", "settings", "ends"),
    [
        ({"<|im_start|>": CONTROL, "<|im_end|>": NORMAL, "<|endoftext|>": CONTROL}, {}, [1, 2]),
        ({"<eos>": CONTROL, "</s>": USER_DEFINED, "<|tool_response>": USER_DEFINED}, {}, [0, 2]),
        ({"</s>": NORMAL, "[PAD]": NORMAL}, {}, []),
        ({"</s>": NORMAL}, {"template": "{{ text }}</s>"}, [0]),
        ({"</s>": CONTROL, "<|end|>": CONTROL}, {}, [0, 1]),
        ({"<|end|>": CONTROL, "<|call|>": CONTROL, "<|return|>": CONTROL}, {}, [1, 2]),
        ({"<|fim_prefix|>": CONTROL, "<|fim_pad|>": CONTROL, "<|file_sep|>": CONTROL}, {}, [1, 2]),
        (dict.fromkeys("abc", CONTROL), {"eom_token_id": 0, "fim_sep_token_id": 2}, [0, 2]),
        (dict.fromkeys("abc", CONTROL), {"model": "llama", "eos_token_id": 99}, [2]),
    ],
)
def test_which_tokens_end_a_text(types, settings, ends):
    assert tokens_of(types, **settings).ends == ends


@pytest.mark.parametrize("type", [NORMAL, UNUSED])
def test_a_templates_markers_are_one_token_each_and_a_users_are_text(load, type):
    template = "<s>{% for m in messages %}<start_of_turn>{{ m.content }}[/INST]{% endfor %}"
    with load({"<start_of_turn>": type, "[/INST]": type, "<b>": type}, template) as llm:
        for text in ("hi", "<b>", "<start_of_turn>"):
            result = llm.generate([{"role": "user", "content": text}], max_tokens=1)
            assert result.stats.prompt_tokens == 3 + len(text)


def test_infill_markers_are_control_tokens():
    types = dict.fromkeys(["<|fim_prefix|>", "<fim_suffix>", "<|middle|>", "<prefix>"], NORMAL)
    assert tokens_of(types).types == [CONTROL, CONTROL, CONTROL, NORMAL]


@pytest.mark.parametrize(
    ("settings", "start"),
    [
        ({"model": "gemma4", "add_bos_token": False, "bos_token_id": 2}, 2),
        ({"model": "llama"}, 1),
        ({"model": "llama", "add_bos_token": False}, None),
        ({"pre": "llama-bpe", "bos_token_id": 0}, 0),
        ({"pre": "qwen2", "bos_token_id": 0}, None),
    ],
)
def test_which_token_starts_a_prompt(settings, start):
    assert tokens_of(dict.fromkeys("abc", CONTROL), **settings).start == start


@pytest.mark.parametrize("adds", [True, False])
@pytest.mark.parametrize("written", ["{{ bos_token }}", "<s>", "  ", ""])
def test_a_chat_has_one_start_token_if_the_file_or_its_template_asks(load, written, adds):
    template = written + "{% for m in messages %}{{ m.content }}{% endfor %}"
    with load({}, template, add_bos_token=adds) as llm:
        expected = len("hi") + (adds or bool(written.strip()))
        assert llm.generate(CHAT, max_tokens=1).stats.prompt_tokens == expected


def test_suppressed_tokens_are_never_chosen(load, reference):
    free = tiny.reference_tokens(reference, [1, 2], 9)
    banned = [free[0], free[5]]
    with load({}, suppress_tokens=[*banned, -1, 10**6]) as llm:
        tokens = llm.generate([1, 2], max_tokens=9).tokens
    assert tokens == tiny.reference_tokens(reference, [1, 2], 9, suppress_tokens=banned)

"""A Modelfile's lines, as layers of a manifest in the way of Ollama's `server/images.go`."""

import hashlib
import json
from collections import Counter

import numpy as np
import pytest

import foretell
from foretell import DraftModel, ForetellError

import ggufs
import tiny

PROMPT = tiny.random_tokens(12)
LETTERS = {"logit_bias": dict.fromkeys(range(64, 70), 20)}  # so that tokens are repeated


def said(role, content):
    return {"role": role, "content": content}


USER = said("user", "hi")


@pytest.fixture
def create(reference, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    ggufs.save(reference, tmp_path / "m.gguf")
    manifest = tmp_path / "manifests/host/library/mine/latest"
    manifest.parent.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()

    def layer(kind, value):
        data = value if isinstance(value, bytes) else json.dumps(value).encode()
        digest = hashlib.sha256(data).hexdigest()
        (tmp_path / f"blobs/sha256-{digest}").write_bytes(data)
        return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}

    def load(**layers):
        layers["model"] = (tmp_path / "m.gguf").read_bytes()
        manifest.write_text(json.dumps({"layers": [layer(*each) for each in layers.items()]}))
        return foretell.load("ollama:mine", draft=None)

    return load


def answer(llm, prompt=PROMPT, **options):
    result = llm.generate(prompt, **{"max_tokens": 20} | options)
    return result.stats.prompt_tokens, result.tokens


def test_its_system_prompt_and_examples_open_a_conversation(create, llm):
    examples, own = [said("user", "one"), said("assistant", "two")], said("system", "Be brief.")
    with create(system="Arr, naïve!".encode(), messages=examples) as pirate:
        whole = [said("system", "Arr, naïve!"), *examples, USER]
        assert answer(pirate, [USER]) == answer(llm, whole)
        assert answer(pirate, [own, USER]) == answer(llm, [own, *examples, USER])
        assert answer(pirate, "raw text") == answer(llm, "raw text")


@pytest.mark.parametrize(
    ("params", "options"),
    [
        ({"temperature": 1.5}, {"temperature": 1.5, "top_k": 40, "top_p": 0.9}),
        ({"top_k": 5, "min_p": 0.1}, {"temperature": 0.8, "top_k": 5, "top_p": 0.9, "min_p": 0.1}),
        ({"temperature": 0}, {}),
        ({"num_ctx": 8, "num_gpu": 1, "mirostat": 2, "typical_p": 1, "num_predict": -1}, {}),
        ({"repeat_penalty": 9, "repeat_last_n": 0, "top_k": None}, {}),
        ({"repeat_penalty": 9, "repeat_last_n": -1}, {"repetition_penalty": 9}),
    ],
)
def test_its_parameters_are_a_requests_defaults(create, llm, params, options):
    with create(params=params) as model:
        assert answer(model, seed=1) == answer(llm, seed=1, **options)
        assert answer(model, temperature=0, repetition_penalty=1) == answer(llm)


def test_its_seed_limit_and_stop_strings(create, llm):
    with create(params={"temperature": 2, "seed": 7, "num_predict": 9}) as model:
        tokens = model.generate(PROMPT).tokens
        assert tokens == answer(model, seed=7)[1][:9] != answer(model, seed=8)[1][:9]
    free = llm.generate(PROMPT, max_tokens=30, **LETTERS).text
    with create(params={"stop": [free[9:13], "<s>"]}) as model:
        assert model.generate(PROMPT, **LETTERS).text == free[: free.index(free[9:13])]
        assert model.generate(PROMPT, logit_bias={tiny.START: 100}).tokens == [tiny.START]


@pytest.mark.parametrize("window", [3, None])
def test_its_penalties_count_the_last_tokens_as_llama_cpps_do(create, reference, draft, window):
    tokens = tiny.random_tokens(60)
    for _ in range(90):
        logits = tiny.reference_logits(reference, tokens)[-1]
        logits[[*LETTERS["logit_bias"]]] += 20
        for token, count in Counter(tokens[-(window or 64) :]).items():
            logits[token] *= 1.1 if logits[token] <= 0 else 1 / 1.1
            logits[token] -= 0.3 * count + 0.5
        tokens.append(int(np.argmax(logits)))
    params = {"repeat_penalty": 1.1, "frequency_penalty": 0.3, "presence_penalty": 0.5}
    with create(params=params | {"repeat_last_n": window}) as model:
        drafter = DraftModel(draft, gamma=4)
        result = model.generate(tokens[:60], max_tokens=90, draft=drafter, **LETTERS)
    assert result.tokens == tokens[60:]
    tiny.assert_speculated(result)


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ({"params": {"temperature": 1, "typical_p": 0.5}}, "typical_p=0.5"),
        ({"params": {"seed": "one"}}, "seed of Ollama's mine"),
        ({"params": b"{"}, "Ollama's mine is damaged"),
        ({"messages": ["hi"]}, "Ollama's mine is damaged"),
        ({"adapter": b""}, "without an adapter"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(create, layers, cause):
    with pytest.raises(ForetellError, match=cause):
        answer(create(**layers))


def test_a_batch_is_not_resumed_under_another_modelfile(create, command, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("hi")
    flags = "--model", "ollama:mine", "--draft", "none", "--max-tokens", 2
    statuses = []
    for system in (b"Arr!", b"Arr!", b"Ahoy!"):
        create(system=system).close()
        statuses.append(command("batch", prompts, "-o", tmp_path / "out.jsonl", *flags).status)
    assert statuses == [0, 0, 1]

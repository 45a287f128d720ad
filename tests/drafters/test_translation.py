"""Drafts with another tokenizer. The models recite one text, each in its own tokens."""

import json
from functools import cache, partial
from itertools import product

import numpy as np
import pytest
import transformers
from scipy.stats import chisquare
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from foretell.backends.native.logits import NativeLogits
from foretell.core.sampling import Sampling
from foretell.core.sequence import Conversation
from foretell.drafters.lookup import LookupDrafter
from foretell.drafters.translation import Translated, Translation, translate_prompt
from foretell.engine.generation import Generation
from foretell.text.tokenizer import Tokenizer
from foretell.text.vocabulary import Vocabulary

from fakes import PROCESSOR, FakeModel, drafting, finish, new_loop, new_request

KINDS = ("byte-level", "byte-fallback", "metaspace")
START, END = 0, 1
WORDS = [
    "the", "tide", "comes", "in", "twice", "a", "day", "and", "goes", "out", "again", "slowly",
    "harbour", "lighthouse", "keeper", "1848", "31415926", "naïve", "日本語", "🦜", "   ", "\n\n",
    "def", "main():", "Harbour.", "ﬁsh",
]  # fmt: skip


def prose(seed, count, words=WORDS):
    return " ".join(np.random.default_rng(seed).choice(words, count))


@cache
def trained(kind, seed=0, size=60, lossy=False, template=None):
    """`size` is about the number of merges. A lossy one folds case and lacks a script."""
    backend = Backend(models.BPE(unk_token="<unk>", byte_fallback=kind == "byte-fallback"))
    special, alphabet = ["<s>", "</s>", "<unk>", f"<own{seed}>"], sorted(set("".join(WORDS)))
    if kind == "byte-level":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    elif kind == "byte-fallback":
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.ByteFallback()
    else:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    words = WORDS
    if lossy or kind == "byte-fallback":
        words = [word for word in WORDS if word.isascii()]
        alphabet = alphabet if kind == "byte-level" else sorted(set("".join(words)))
    if lossy:
        backend.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    settings = {"special_tokens": special, "initial_alphabet": alphabet, "show_progress": False}
    trainer = trainers.BpeTrainer(vocab_size=len(alphabet) + size, **settings)
    backend.train_from_iterator([prose(seed, 60, words)], trainer)
    if kind == "byte-fallback":  # as Llama 2's, whose leading space comes from its normalizer
        vocabulary = backend.get_vocab()
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
        merges = list(map(tuple, json.loads(backend.to_str())["model"]["merges"]))
        backend.model = models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
        spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer, backend.pre_tokenizer = normalizers.Sequence(spaces), None
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    inner = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    return Vocabulary(Tokenizer(kind, inner))


def reciter(vocabulary, text, slips=0.0):
    """It knows its place by the last bytes of its history, whatever tokens they came in."""
    data, size = text.encode(), len(vocabulary.tokenizer.inner)
    tokens = vocabulary.encode(data)
    by_start = {}
    at = 0
    for token in tokens:
        by_start[at] = token
        at += len(vocabulary.piece(token))

    def logits(history):
        written = b"".join(map(vocabulary.piece, history)).lstrip(b" ")
        random = np.random.default_rng(len(written))
        values = random.standard_normal(size)
        values[[START, 2, 3]] = -20
        if data.startswith(written):
            rest = data[len(written) :]
            best = by_start.get(len(written)) or [*vocabulary.encode(rest[:40]), END][0]
            values[best] += 12 * (random.random() >= slips)
        return values

    return FakeModel(logits, vocab_size=size, context=5000)


def translated(target, draft, model, **settings):
    drafter = drafting(model, **settings)
    host = partial(NativeLogits, PROCESSOR)
    translation = Translation(target, draft, model.vocab_size, frozenset({END}), host)
    drafter.draft.view = partial(Translated, translation)
    return drafter


def generate(vocabulary, model, *drafters, prompt, **settings):
    request = new_request(drafters, prompt, ends=frozenset({END}), **{"max_tokens": 400} | settings)
    generation = Generation(request, vocabulary.tokenizer, model.vocab_size)
    return finish(new_loop(model), generation)


@pytest.mark.parametrize("kind", KINDS)
def test_any_run_of_bytes_comes_back_from_its_tokens(kind):
    vocabulary, data = trained(kind), prose(1, 30).encode()
    for begin, end in np.sort(np.random.default_rng(0).integers(0, len(data), (200, 2))):
        run = data[begin:end]
        if kind == "metaspace":  # it has no tokens for parts of a character
            run = run.decode(errors="ignore").encode()
        assert b"".join(map(vocabulary.piece, vocabulary.encode(run))) == run


def test_text_that_spells_a_control_token_stays_text():
    vocabulary = trained("byte-level")
    assert END not in vocabulary.encode(b"a </s>")
    assert vocabulary.piece(END) == vocabulary.piece(10**6) == b""


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("target_kind", "draft_kind"), list(product(KINDS, repeat=2)))
def test_every_pairing_gives_plains_tokens(target_kind, draft_kind, seed):
    random = np.random.default_rng(seed)
    target = trained(target_kind, 0, (20, 90)[seed % 2])
    draft = trained(draft_kind, 1, (90, 20)[seed % 2])
    text = "the " + prose(seed, 50)
    settings = {
        "prompt": target.encode(text.encode())[: random.integers(1, 30)],
        "sampling": Sampling(temperature=(0, 0.7)[seed // 2]),
        "seed": seed,
        "logprobs": True,
    }
    plain = generate(target, reciter(target, text), **settings)
    model = reciter(draft, text, slips=0.15)
    drafter = translated(target, draft, model, gamma=4 if seed == 3 else None)
    result = generate(
        target, reciter(target, text), LookupDrafter(shared=False), drafter, **settings
    )
    assert (result.tokens, result.logprobs) == (plain.tokens, plain.logprobs)
    assert 0 < result.stats.accepted < result.stats.drafted
    assert 0 not in model.passes


@pytest.mark.parametrize(("target_size", "draft_size"), [(10, 90), (90, 10), (50, 50)])
@pytest.mark.parametrize(("target_kind", "draft_kind"), list(product(KINDS, repeat=2)))
def test_two_models_that_recite_one_text_nearly_always_agree(
    target_kind, draft_kind, target_size, draft_size
):
    target, draft = trained(target_kind, 0, target_size), trained(draft_kind, 1, draft_size)
    text = "the " + prose(5, 60, [word for word in WORDS if word.isascii()])
    drafter = translated(target, draft, reciter(draft, text), gamma=6)
    result = generate(target, reciter(target, text), drafter, prompt=target.encode(b"the")[:1])
    assert b"".join(map(target.piece, result.tokens)).endswith(text[-20:].encode())
    assert result.stats.tokens_per_pass > 4.5


def test_the_drafts_end_of_turn_guesses_the_targets():
    target, draft, text = trained("byte-level", 0), trained("metaspace", 1), "the tide comes in"
    drafter = translated(target, draft, reciter(draft, text), gamma=30)
    result = generate(
        target, reciter(target, text), drafter, prompt=target.encode(b"the"), trace=True
    )
    last = result.trace[-1].emitted[-1]
    assert (last.token, last.source) == (END, "model")


@pytest.mark.parametrize("kind", ["byte-level", "metaspace"])
def test_a_draft_that_changes_the_text_never_drifts_from_it(kind):
    target, draft, text = (
        trained("byte-level"),
        trained(kind, 1, lossy=True),
        "the " + prose(2, 120),
    )
    model = reciter(draft, "the")
    drafter = translated(target, draft, model, gamma=2)
    settings = {"prompt": target.encode(b"the"), "max_tokens": 900}
    result = generate(target, reciter(target, text), drafter, **settings)
    assert result.tokens == generate(target, reciter(target, text), **settings).tokens
    held = b"".join(map(draft.piece, model.texts[0])).lstrip()
    whole = b"".join(map(draft.piece, draft.encode(text.encode())))
    assert whole.startswith(held)
    assert len(held) > len(whole) - 30


def test_the_work_of_a_round_does_not_grow_with_the_context(monkeypatch):
    target, draft, text = trained("byte-level"), trained("byte-fallback", 1), "the " + prose(3, 300)
    model, sizes, encode = reciter(draft, text), [], Vocabulary.encode_with_starts
    recital, drafter = reciter(target, text), translated(target, draft, model, gamma=3)
    monkeypatch.setattr(
        Vocabulary,
        "encode_with_starts",
        lambda self, data: sizes.append(len(data)) or encode(self, data),
    )
    result = generate(target, recital, drafter, prompt=target.encode(b"the"), max_tokens=2000)
    assert len(result.tokens) > 500
    assert max(sizes) < 100
    assert max(model.passes) < 40


def test_a_draft_that_gives_no_whole_token_ends_the_round():
    target, draft = trained("metaspace"), trained("byte-level", 1)
    (stray,) = draft.encode(b"\xe6")
    size = len(draft.tokenizer.inner)
    model = FakeModel(lambda history: np.where(np.arange(size) == stray, 0, -np.inf), size)
    drafter, text = translated(target, draft, model, gamma=4), "the tide comes in"
    result = generate(target, reciter(target, text), drafter, prompt=target.encode(b"the"))
    assert (result.text.strip(), result.stats.drafted) == ("tide comes in", 0)


def test_the_draft_sees_the_chat_in_its_own_template_or_else_as_text():
    target = trained("byte-level")
    chat = Conversation([{"role": "user", "content": "the tide"}], {}, " comes")
    prompt = [START, 3, *target.encode(b"a day")]

    def seen(template):
        draft = trained("byte-level", 1, template=template)
        tokens, _ = translate_prompt(target, draft, prompt, chat)
        return draft.tokenizer.decode(tokens, special=True)

    assert seen("<own1>{{ messages[0].content }}") == "<own1>the tide comes"
    assert seen(None) == seen("{{ raise_exception('no') }}") == "<s>a day"


def unigram(vocabulary, chances):
    values = np.full(len(vocabulary.tokenizer.inner), -np.inf)
    for piece, chance in chances.items():
        values[vocabulary.tokens[piece]] = np.log(chance)
    return FakeModel(lambda history: values, len(values), context=5000)


def test_a_translated_guess_takes_the_targets_noise():
    target, draft = trained("byte-level", 0, 4), trained("metaspace", 1, 4)
    chances = {b"1": 0.4, b"3": 0.3, b"5": 0.3}
    drafter = translated(target, draft, unigram(draft, chances), gamma=4)
    settings = {"prompt": target.encode(b"1"), "sampling": Sampling(temperature=1)}
    stats = generate(target, unigram(target, chances), drafter, **settings).stats
    assert stats.accepted == stats.drafted > 300


def test_under_the_rejection_rule_output_follows_the_target():
    target, draft = trained("byte-level", 0, 4), trained("metaspace", 1, 4)
    drafter = translated(target, draft, unigram(draft, {b"1": 0.7, b"3": 0.3}), gamma=3)
    settings = {"sampling": Sampling(temperature=1), "rejection": True, "max_tokens": 2000}
    model = unigram(target, {b"1": 0.4, b"3": 0.6})
    result = generate(target, model, drafter, prompt=target.encode(b"1"), **settings)
    pairs = [result.text[at : at + 2] for at in range(0, 2000, 2)]
    counts = [pairs.count(pair) for pair in ("11", "13", "31", "33")]
    assert chisquare(counts, [160, 240, 240, 360]).pvalue > 0.005
    assert 0 < result.stats.accepted < result.stats.drafted

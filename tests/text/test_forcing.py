"""Text that a grammar forces is found in stretches, however long it is."""

import pytest
import tokenizers
import transformers

import foretell
from foretell.text.grammar import Grammars
from foretell.text.lark import Lark
from foretell.text.tokenizer import Tokenizer
from foretell.text.vocabulary import Vocabulary

WORDS = "the quick brown fox jumps over pleasant hills, please"


def matcher_for(regex, normalizer=None):
    """Over a vocabulary in which each of the words is a token."""
    inner = tokenizers.ByteLevelBPETokenizer()
    inner.train_from_iterator([WORDS], min_frequency=1, show_progress=False)
    inner.normalizer = normalizer or tokenizers.normalizers.NFC()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=inner._tokenizer)
    grammars = Grammars(Vocabulary(Tokenizer("words", fast)), len(fast), frozenset(), {})
    lark = Lark()
    return grammars.compile(lark, lark.regex(regex))(), fast


def test_forced_text_is_cut_as_the_tokenizer_cuts_it_across_stretches():
    text = " ".join([WORDS] * 20)
    matcher, tokenizer = matcher_for(text + "[.!]")
    for token in tokenizer.encode(text):
        assert not matcher.forbidden()[token]
        assert matcher.forced()[:1] in ([token], [])
        assert len(tokenizer.decode(matcher.forced())) <= 256
        matcher.advance(token)
    assert matcher.forced() == []


def test_a_token_that_reaches_past_the_forced_text_stays_allowed():
    matcher, tokenizer = matcher_for("the quick pleas(e|ant)")
    assert matcher.forced() == tokenizer.encode("the quick")
    assert (~matcher.forbidden()).sum() == 1
    for token in matcher.forced():
        matcher.advance(token)
    assert not matcher.forbidden()[tokenizer.encode(" please pleasant")].any()


def test_text_that_the_tokenizer_would_change_is_left_to_the_model():
    matcher, tokenizer = matcher_for("THE fox", tokenizers.normalizers.Lowercase())
    assert matcher.forced() == []
    assert not matcher.forbidden()[tokenizer.convert_tokens_to_ids("T")]


@pytest.mark.parametrize("draft", [None, "lookup"])
@pytest.mark.parametrize(
    "response_format",
    [
        {"type": "regex", "regex": "[xy]a{1000000}"},
        {"type": "grammar", "grammar": "start: /[xy]/ run{9999}\nrun: /a{99999}/"},
    ],
    ids=["a million bytes", "a billion bytes"],
)
def test_the_start_of_a_huge_forced_run_is_answered(target, draft, response_format):
    with foretell.load(target, draft=draft, device="cpu") as llm:
        result = llm.generate("a", response_format=response_format, max_tokens=300)
    assert (result.text[1:], result.finish_reason) == ("a" * 299, "length")

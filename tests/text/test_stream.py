import pytest
import tokenizers

from foretell.chat.parser import Expectation, ReplyParser
from foretell.text.stream import TextStream
from foretell.text.tokenizer import Tokenizer

import tiny

BYTES = Tokenizer("bytes", tiny.tokenizer())


def pieces(text, stops=(), cut=None):
    stream, parser, out = TextStream(BYTES.decode), ReplyParser(Expectation(), stops), []
    for token in BYTES.encode(text, special=False)[:cut]:
        parser.push(stream.push(token), last=False)
        out.append(stream.release(parser.held))
        if parser.stopped:
            break
    parser.push("", last=True)
    return [*out, stream.release(parser.held)]


def test_characters_split_over_tokens_arrive_whole():
    assert [piece for piece in pieces("naïve 🦜 日本語") if piece] == list("naïve 🦜 日本語")


def test_half_a_character_at_the_end_is_dropped():
    assert "".join(pieces("ok 🦜", cut=-1)) == "ok "


@pytest.mark.parametrize(
    ("text", "stops", "expected"),
    [
        ("one END two", ["END"], "one "),
        ("one EN", ["END"], "one EN"),
        ("aaab", ["aab"], "a"),
        ("xabc", ["bc", "abc"], "x"),
        ("a🦜b", ["🦜"], "a"),
    ],
)
def test_no_part_of_a_stop_string_is_ever_shown(text, stops, expected):
    assert "".join(pieces(text, stops)) == expected


def test_text_is_held_no_longer_than_it_must_be():
    assert pieces("xENy", ["END"]) == ["x", "", "", "ENy", ""]


@pytest.mark.parametrize(
    ("prompt", "answer"), [("luck 🍀\n", "ok"), ("鰯鰊", "鯖!"), ("a🍀🍀", "🍀")]
)
@pytest.mark.parametrize("inside", [0, 1])
def test_byte_fallback_at_the_end_of_a_prompt_does_not_spoil_the_answer(prompt, answer, inside):
    decoder = tokenizers.decoders.ByteFallback()
    tokens, cut = list((prompt + answer).encode()), len(prompt.encode()) + inside * (answer != "ok")
    stream = TextStream(lambda ids: decoder.decode([f"<0x{i:02X}>" for i in ids]), tokens[:cut])
    assert "".join(stream.push(token) for token in tokens[cut:]) == answer


def test_a_sentencepiece_space_is_kept_between_words_and_after_a_raw_prompt():
    decoder, words = tokenizers.decoders.Metaspace(), ["▁one", "▁two", "s", "▁"]

    def text(tokens, continues=()):
        stream = TextStream(lambda ids: decoder.decode([words[i] for i in ids]), continues)
        return "".join(stream.push(token) for token in tokens)

    assert text([0, 1, 2, 3, 0]) == "one twos  one"
    assert text([1], continues=[0]) == " two"


def test_a_run_of_special_tokens_is_not_decoded_again_and_again():
    sizes = []

    def decode(tokens):
        sizes.append(len(tokens))
        return BYTES.decode(tokens)

    stream, (a,), special = TextStream(decode), BYTES.encode("a", special=False), 256
    assert "".join(map(stream.push, [a, *[special] * 500, a])) == "aa"
    assert max(sizes) < 20

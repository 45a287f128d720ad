import pytest

from foretell.core.errors import ForetellError
from foretell.text.prompts import read_rows

JSONL = (
    '{"prompt": "naïve\u2028", "category": "a"}\n{"question": "q", "id": 7}\n'
    '{"turns": ["first", "second"]}\n{"messages": [{"role": "user", "content": "m"}]}\n'
)
CONTENTS = ["naïve\u2028", "q", "first", [{"role": "user", "content": "m"}]]
SAVES = {
    "clean": lambda text: text,
    "windows": lambda text: text.replace("\n", "\r\n"),
    "mark": lambda text: "\ufeff" + text,
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "no last newline": str.rstrip,
}


def rows(tmp_path, data, name="prompts.jsonl"):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return list(read_rows(tmp_path / name))


@pytest.mark.parametrize("save", SAVES)
def test_however_a_file_was_saved(tmp_path, save):
    for name in ("prompts.jsonl", "prompts.txt"):
        assert [row.content for row in rows(tmp_path, SAVES[save](JSONL), name)] == CONTENTS
    text = SAVES[save]("one\n{two}\n")
    assert [row.content for row in rows(tmp_path, text, "prompts.txt")] == ["one", "{two}"]


@pytest.mark.parametrize(
    "bad", ["{", "[1]", '{"answer": 1}', '{"prompt": ""}', '{"turns": []}', '{"messages": "x"}']
)
def test_a_bad_row_has_its_line_and_the_rest_follow(tmp_path, bad):
    found = rows(tmp_path, f'{{"prompt": "a"}}\n\n{bad}\n{{"prompt": "b"}}')
    assert [(row.line, bool(row.error)) for row in found] == [(1, False), (3, True), (4, False)]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_named_as_the_cause(tmp_path, encoding):
    with pytest.raises(ForetellError, match="UTF-8"):
        rows(tmp_path, ("é" if encoding == "cp1252" else "e").encode(encoding))


def test_an_empty_file(tmp_path):
    with pytest.raises(ForetellError, match="no prompts"):
        rows(tmp_path, "\n")

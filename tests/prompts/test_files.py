import csv
import io
import json
import tracemalloc

import pyarrow.parquet
import pytest

from foretell.core.errors import ForetellError
from foretell.prompts.files import open_prompts
from foretell.prompts.rows import Columns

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


def rows(tmp_path, data, name="prompts.jsonl", **columns):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    with open_prompts(tmp_path / name, Columns(**columns)) as file:
        return list(file)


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


TEXTS = [
    f'{n}: a, b; "c"\tnaïve | 日本語 =1+1' + "\nmore\n\nlines" * (n % 3 == 0) for n in range(20)
]
RECORDS = [{"id": str(n), "prompt": text} for n, text in enumerate(TEXTS)]


def table(separator=",", header=("id", "prompt"), above="", between=()):
    out = io.StringIO(above, newline="")
    out.seek(len(above))
    writer = csv.writer(out, delimiter=separator, lineterminator="\n")
    writer.writerow(header)
    for record in RECORDS:
        writer.writerows([[record[name.strip().lower()] for name in header], *between])
    return out.getvalue()


FILES = {
    "a.jsonl": "".join(json.dumps(each) + "\n" for each in RECORDS),
    "array.json": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "one line.json": json.dumps(RECORDS),
    "strings.json": json.dumps(TEXTS),
    "array.jsonl": json.dumps(RECORDS, indent=1),
    "jq.json": "\n".join(json.dumps(each, indent=2) for each in RECORDS),
    "a.csv": table(),
    "semicolons.CSV": table(";"),
    "a.tsv": table("\t"),
    "from excel.txt": table("\t"),
    "piped": table(),
    "upper case.csv": table(header=("ID", " Prompt ")),
    "one column.csv": table(";", ("prompt",)),
    "empty rows.csv": table(between=[["", ""], []]),
    "title.csv": table(";", above="Prompts, for March;\n;\n"),
    "hint.csv": table(";", above="sep=;\n"),
    "joined.csv": table(between=[["id", "prompt"]]),
    "alpaca.json": json.dumps(
        [{"instruction": text, "input": "", "output": "x"} for text in TEXTS]
    ),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("save", ["clean", "windows", "mark", "no last newline"])
def test_every_format_gives_the_same_prompts(tmp_path, name, save):
    found = rows(tmp_path, SAVES[save](FILES[name]), name)
    assert [row.content for row in found] == TEXTS
    assert len({row.line for row in found}) == 20


def test_parquet(tmp_path):
    turns = [{"role": "user", "content": "a"}, {"role": "tool", "content": "b", "name": "n"}]
    for records, contents in ((RECORDS, TEXTS), ([{"Messages": turns}], [turns])):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a")
        assert [row.content for row in rows(tmp_path, (tmp_path / "a").read_bytes())] == contents
    with pytest.raises(ForetellError, match=r"prompts\.jsonl"):
        rows(tmp_path, (tmp_path / "a").read_bytes()[:-9])


def test_the_shapes_of_other_tools(tmp_path):
    turns = [{"from": who, "value": who} for who in ("human", "gpt", "human", "gpt")]
    records = [
        {"conversations": turns, "system": "s"},
        {"instruction": "Translate.", "input": "chat", "output": "cat"},
        {"custom_id": "r", "url": "/v1/completions", "body": {"prompt": "p"}},
    ]
    shared, alpaca, openai = rows(tmp_path, "\n".join(map(json.dumps, records)))
    assert [each["role"] for each in shared.content] == ["system", "user", "assistant", "user"]
    assert alpaca.content == "Translate.\n\nchat"
    assert (openai.content, openai.kept) == ("p", {"custom_id": "r"})


def test_columns_templates_and_settings(tmp_path):
    text = 'Text;Lang;Temperature;Max Tokens;stop\n{lang};fr;0,7;16.0;"[""a""]"\nb;;;1.000;.\n'
    first, second = rows(
        tmp_path, text, "a.csv", template='{{{lang}}} {"a": 1} {TEXT}', keep=("Lang",)
    )
    assert (first.content, first.kept) == ('{fr} {"a": 1} {lang}', {"Lang": "fr"})
    assert first.settings == {"temperature": 0.7, "max_tokens": 16, "stop": ["a"]}
    assert second.settings == {"stop": ".", "max_tokens": "1.000"}
    assert [row.content for row in rows(tmp_path, text, "a.csv", prompt="text")] == ["{lang}", "b"]
    assert rows(tmp_path, "a\n", "a.txt", template="<{text}>")[0].content == "<a>"
    assert rows(tmp_path, '{"a": 0}', template="<{a}>")[0].content == "<0>"


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", "title,body\na,b\n", "no header.*'title,body'.*--column"),
        ("a.csv", "\nprompt,question\na,b\n", "line 2 has prompt, question; choose"),
        ("a.csv", "prompt,Prompt\na,b\n", "more than one column prompt"),
        ("a.csv", 'id,prompt\n1,a\n2,"b\n3,c\n', "line 3: a quoted cell"),
        ("a.csv", 'id,prompt\n1,"a\nb\nc"\n2,"d\n', "line 5: a quoted cell"),
        ("a.csv", "prompt\na\né\n".encode("cp1252"), "line 3 is not UTF-8"),
        ("piped", "prompt\na\n", "line 1 may be a table's header"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": b}\n]', "line 3: not valid JSON"),
        ("a.json", '[\n{"prompt": "a"},\n', "not closed"),
        ("a.json", "[\n" + '"long enough",\n' * 9000 + "oops]", "line 9002"),
        ("a.xlsx", b"PK\3\4", "save its sheet as CSV"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_ambiguous_file_gets_the_cause_and_the_line(tmp_path, name, data, message):
    with pytest.raises(ForetellError, match=message):
        rows(tmp_path, data, name)


def test_a_row_with_an_unquoted_separator_is_not_misread(tmp_path):
    (row,) = rows(tmp_path, "id,prompt\n1,Hello, you\n", "a.csv")
    assert (row.line, "needs quotes" in row.error) == (2, True)


@pytest.mark.parametrize("name", ["a.jsonl", "one line.json", "a.csv"])
def test_files_are_streamed(tmp_path, name):
    text = FILES[name]
    text = "[" + ",".join([text[1:-1]] * 1000) + "]" if name.endswith("json") else text * 1000
    (tmp_path / name).write_text(text)
    tracemalloc.start()
    with open_prompts(tmp_path / name) as file:
        count, peak = sum(1 for _ in file), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak < 1_000_000) == (20_000, True)

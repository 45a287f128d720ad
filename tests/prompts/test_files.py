import csv
import io
import json
import random
import tracemalloc

import pyarrow.parquet
import pytest

from foretell.core.errors import ForetellError
from foretell.prompts.columns import Columns
from foretell.prompts.files import open_prompts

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


def rows(tmp_path, data, name="prompts.jsonl", format=None, **columns):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    with open_prompts(tmp_path / name, Columns(**columns), format) as file:
        return list(file)


@pytest.mark.parametrize("save", SAVES)
def test_however_a_file_was_saved(tmp_path, save):
    assert [row.content for row in rows(tmp_path, SAVES[save](JSONL))] == CONTENTS
    text = SAVES[save]("one\n{two}\n")
    assert [row.content for row in rows(tmp_path, text, "prompts.txt")] == ["one", "{two}"]


@pytest.mark.parametrize(
    "bad", ["{", "[1]", '{"answer": 1}', '{"prompt": ""}', '{"turns": []}', '{"messages": "x"}']
)
def test_a_bad_row_has_its_line_and_the_rest_follow(tmp_path, bad):
    found = rows(tmp_path, f'{{"prompt": "a"}}\n\n{bad}\n{{"prompt": "b"}}')
    assert [(row.line, bool(row.error)) for row in found] == [(1, False), (3, True), (4, False)]


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named_as_the_cause(tmp_path, encoding):
    with pytest.raises(ForetellError, match="UTF-8"):
        rows(tmp_path, "é".encode(encoding))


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
    "lines.json": "".join(json.dumps(each) + "\n" for each in RECORDS),
    "bars.csv": table("|"),
    "upper case.csv": table(header=("ID", " Prompt ")),
    "one column.csv": table(";", ("prompt",)),
    "empty rows.csv": table(between=[["", ""], []]),
    "title.csv": table(";", above="Prompts, for March;\n;\n"),
    "hint.csv": table(";", above="sep=;\n"),
    "joined.csv": table(between=[["id", "prompt"]]),
    "marks.csv": table(between=[["\ufeffid", "prompt"]]),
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
        data = (tmp_path / "a").read_bytes()
        assert [row.content for row in rows(tmp_path, data, "a.parquet")] == contents
    with pytest.raises(ForetellError, match=r"a\.parquet"):
        rows(tmp_path, data[:-9], "a.parquet")


@pytest.mark.parametrize(
    "first", ["Define: answer, question, reply", "prompt", "id\tprompt", '{"prompt": "a"}', "PAR1"]
)
def test_a_text_file_is_one_prompt_a_line_whatever_it_holds(tmp_path, first):
    lines = [first, '["a", "b"]', "c, d, e"]
    assert [row.content for row in rows(tmp_path, "\n".join(lines), "a.txt")] == lines


@pytest.mark.parametrize("name", ["odd", "a.md", "a.txt", "a.jsonl"])
def test_a_given_format_comes_before_the_suffix(tmp_path, name):
    assert [row.content for row in rows(tmp_path, table("\t"), name, "tsv")] == TEXTS


def test_no_cell_is_ever_taken_for_the_header(tmp_path):
    """In any table, with or without a title, whose cells are full of the known words."""
    chance = random.Random(0)
    cells = ["question", "prompt", "text", "a, question, b", "x;prompt", 'a "b"', "c\nprompt", ""]
    for _ in range(400):
        header = ["text", "label", "notes", "more"][: chance.randint(1, 4)]
        body = [
            [chance.choice(cells[:-1]), *chance.choices(cells, k=len(header) - 1)]
            for _ in range(chance.randint(2, 9))
        ]
        title = [["Tickets", *[""] * (len(header) - 1)], []] * chance.randint(0, len(header) > 1)
        out = io.StringIO()
        writer = csv.writer(out, delimiter=chance.choice(",;\t") if header[1:] else ",")
        writer.writerows([*title, header, *body])
        found = rows(tmp_path, out.getvalue(), "a.csv", prompt="text")
        assert [row.content for row in found] == [row[0] for row in body], out.getvalue()
        with pytest.raises(ForetellError, match="--column"):
            rows(tmp_path, out.getvalue(), "a.csv")


@pytest.mark.parametrize(
    ("text", "contents"),
    [
        ("prompt\nHello, you\nHi, there\nprompt\n", ["Hello, you", "Hi, there", "prompt"]),
        ("sep=,\nprompt\na\n", ["a"]),
        ("Title\n\nprompt\na\n", ["a"]),
        (",prompt\n0,a\n1,b\n", ["a", "b"]),
        ("Title,\nprompt,notes\na,\nb,\n", ["a", "b"]),
        ("Title\nMade on,Monday\nid,prompt,notes\n1,a,x\n2,b,y\n", ["a", "b"]),
        ("id,prompt\n1,a,\n2,b,\n", ["a", "b"]),
    ],
)
def test_headers_as_people_write_them(tmp_path, text, contents):
    assert [row.content for row in rows(tmp_path, text, "a.csv")] == contents


USER = {"role": "user", "content": "Hi"}


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        ({"prompt": "Hi"}, {}),
        ({"question": "Hi"}, {}),
        ({"turns": ["Hi"]}, {}),
        ({"instruction": "Hi"}, {}),
        ({"messages": [USER]}, {}),
        ({"messages": [{"role": "system", "content": "s"}, USER]}, {}),
        ({"conversations": [{"from": "human", "value": "Hi"}]}, {}),
        ({"custom_id": "c", "body": {"messages": [USER]}}, {}),
        ({"text": "Hi"}, {"prompt": "text"}),
        ({"text": "i"}, {"template": "H{text}"}),
    ],
)
def test_a_rows_system_prompt_reaches_every_shape(tmp_path, record, columns):
    (row,) = rows(tmp_path, json.dumps(record | {"System": "s"}), **columns)
    assert row.content == [{"role": "system", "content": "s"}, USER]
    assert not row.request or row.request.body["messages"] == row.content


def test_a_row_with_two_system_prompts_keeps_both(tmp_path):
    record = {"system": "s", "messages": [{"role": "system", "content": "t"}, USER]}
    (row,) = rows(tmp_path, json.dumps(record))
    assert [each["content"] for each in row.content] == ["s", "t", "Hi"]


def test_a_column_that_makes_the_prompt_is_data(tmp_path):
    text = "System,Temperature,seed,Price ($)\nLinux,31,7,5\n"
    (row,) = rows(tmp_path, text, "a.csv", template="{system} {temperature} {Price ($)} {a|b}")
    assert (row.content, row.settings) == ("Linux 31 5 {a|b}", {"seed": 7})
    (row,) = rows(tmp_path, "stop\nMill Street\n", "a.csv", prompt="stop")
    assert (row.content, row.settings) == ("Mill Street", {})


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
        ("a.csv", "title,body\na,b\n", "header on line 1 has title, body; choose.*--column"),
        ("a.csv", "\nprompt,question\na,b\n", "line 2 has prompt, question; choose"),
        ("a.csv", "prompt,Prompt\na,b\n", "more than one column prompt"),
        ("a.csv", 'id,prompt\n1,a\n2,"b\n3,c\n', "line 3: a quoted cell"),
        ("a.csv", 'id,prompt\n1,"a\nb\nc"\n2,"d\n', "line 5: a quoted cell"),
        ("a.csv", "prompt\na\né\n".encode("cp1252"), "not UTF-8 text, near.*xe9"),
        ("piped", "prompt\na\n", "no suffix.*--format"),
        ("a.csv", "Prompt\nid,prompt\n1,a\n", "line 1 or line 2 may be the header"),
        ("a.csv", '"prompt\na\n', "line 1: a quoted cell"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": b}\n]', "line 3: not valid JSON"),
        ("a.json", '// mine\n[\n"a",\n"b"\n]', "line 1: not valid JSON"),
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
    assert (row.line, row.id, "needs quotes" in row.error) == (2, "1", True)
    (row,) = rows(tmp_path, "prompt,id\nHello, you,1\n", "a.csv")
    assert (row.id, "needs quotes" in row.error) == (None, True)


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

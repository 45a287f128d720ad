import csv
import json
import os
import resource
import shutil
import tracemalloc
from contextlib import closing
from pathlib import Path

import openai.types.chat
import openai.types.responses
import pytest

from foretell.batch.layouts import JsonLines, Spreadsheet, Stamp
from foretell.batch.output import Output
from foretell.cli.flags import SamplingFlags
from foretell.runtime.requests import RequestBuilder
from foretell.settings.declaration import Place, declared
from foretell.settings.options import Options

import tiny


@pytest.fixture
def batch(command, target, tmp_path):
    rows = [json.dumps({"prompt": f"row {index}", "id": index}) for index in range(70)]
    rows[3], rows[5] = "{oops", json.dumps({"prompt": "x" * 600})
    (tmp_path / "in.jsonl").write_text("\n".join(rows))

    def run(*flags, output="out.jsonl", raw=True):
        paths = [tmp_path / "in.jsonl", "-o", tmp_path / output]
        return command("batch", *paths, "-m", target, *["--raw"] * raw, "--max-tokens", 5, *flags)

    return run


def answers(path):
    rows = map(json.loads, path.read_text().splitlines())
    return [(row["line"], row["id"], row.get("tokens"), "error" in row) for row in rows]


def test_every_row_is_answered_in_order_and_bad_ones_get_errors(batch, llm, tmp_path):
    assert batch().status == 0
    rows = answers(tmp_path / "out.jsonl")
    assert [row[0] for row in rows] == list(range(1, 71))
    assert [row[0] for row in rows if row[3]] == [4, 6]
    assert rows[69] == (70, 69, llm.generate("row 69", max_tokens=5).tokens, False)


@pytest.mark.parametrize("cut", [0, 5, 3000, -1, None])
def test_a_killed_job_resumes_with_no_row_lost_or_doubled(batch, tmp_path, cut):
    output = tmp_path / "out.jsonl"
    batch()
    expected, kept = answers(output), output.read_bytes()[:cut]
    output.write_bytes(kept)
    assert batch("--draft", "none").status == 0
    assert answers(output) == expected
    assert output.read_bytes().startswith(kept[: kept.rfind(b"\n") + 1])


def test_nothing_else_is_ever_overwritten(batch, tmp_path):
    batch()
    (tmp_path / "notes.txt").write_text("no newline")
    (tmp_path / "link.jsonl").symlink_to(tmp_path / "in.jsonl")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "other prompts or settings" in batch("--temperature", 1).err
    assert "holds something else" in batch(output="notes.txt").err
    assert "is the input" in batch(output="link.jsonl").err
    with closing(Output(tmp_path / "busy.jsonl", JsonLines([Stamp(2, "job")]))):
        assert "another job is writing" in batch(output="busy.jsonl").err
    assert {path: path.read_bytes() for path in before} == before


def test_a_bad_setting_ends_the_job_and_writes_no_row(batch, tmp_path):
    assert batch("--top-p", 2).status == 1
    assert not (tmp_path / "out.jsonl").exists()
    assert batch("--logit-bias", '{"9999": 1}').status == 1  # which only the model can tell
    assert (tmp_path / "out.jsonl").read_text() == ""


def test_rows_that_lacked_memory_are_tried_again(batch, tmp_path):
    (tmp_path / "in.jsonl").write_text("\n".join(f'{{"prompt": "{"a" * n}"}}' for n in (5, 300, 9)))
    assert "try those rows again" in batch("--cache-memory", "100KB").err
    assert [row[::3] for row in answers(tmp_path / "out.jsonl")] == [(1, 0), (2, 1), (3, 0)]
    assert batch().status == 0
    assert [row[::3] for row in answers(tmp_path / "out.jsonl")] == [(1, 0), (3, 0), (2, 0)]


def test_other_weights_in_the_same_folder_are_refused_and_a_moved_model_is_not(batch, tmp_path):
    folder = tmp_path / "model"
    assert batch("-m", tiny.save(tiny.model(seed=1), folder)).status == 0
    assert batch("-m", shutil.copytree(folder, tmp_path / "moved")).status == 0
    assert "model that has changed" in batch("-m", tiny.save(tiny.model(seed=2), folder)).err


def test_an_output_of_format_1_resumes(command, target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").symlink_to(target)
    Path("in.txt").write_text("one\ntwo\nthree\n")
    stamp = '{"format": 1, "job": "7e6533fbe0c03fea", '
    kept = stamp + '"line": 1, "id": null, "text": "kept"}\n'
    failed = stamp + '"line": 2, "id": null, "error": "memory ran out while generating; try"}\n'
    Path("out").write_text(kept + failed + stamp[:9])
    assert command("batch", "in.txt", "-o", "out", "-m", "model", "--max-tokens", 2).status == 0
    lines = Path("out").read_text().splitlines(keepends=True)
    assert lines[0] == kept
    assert all(line.startswith(stamp) for line in lines)
    assert [row[::3] for row in answers(Path("out"))] == [(1, 0), (2, 0), (3, 0)]


@pytest.mark.parametrize(
    ("table", "flags", "job", "is_misread"),
    [
        (
            "Report;;\n\nid;prompt;max_tokens\n1;one;3\n2;;\n3;a;b;c\n",
            [],
            "620b9239305359a5",
            False,
        ),
        (
            "id,prompt,system,presence_penalty\n\n\n1,a,s,1\n2,b,,\n3,c,s,\n",
            [],
            "2161ccebcb4dfad8",
            True,
        ),
        ("id,seed\n\n\n1,7\n2,8\n3,9\n", ["--template", "{seed}"], "dfda6292d547a0e1", True),
    ],
)
def test_an_earlier_releases_job_goes_on(command, tmp_path, table, flags, job, is_misread):
    (tmp_path / "in.csv").write_text(table)
    (tmp_path / "out").write_text(f'{{"format": 2, "job": "{job}", "line": 4, "id": "1"}}\n')
    model = Path(__file__).parents[1] / "promises/stored/model"
    paths = [tmp_path / "in.csv", "-o", tmp_path / "out", "-m", model]
    ran = command("batch", *paths, "--max-tokens", 4, *flags)
    assert (ran.status, "such as line 4 differently" in ran.err) == (0, is_misread)
    assert [(row["job"], row["id"]) for row in written(tmp_path / "out")] == [
        (job, each) for each in "123"
    ]


def test_a_system_prompt_that_is_added_to_the_input_makes_another_job(batch, tmp_path):
    write(tmp_path, {"prompt": "hi"})
    assert batch(raw=False).status == 0
    write(tmp_path, {"prompt": "hi", "system": "s"})
    assert "other prompts or settings" in batch(raw=False).err


def test_a_full_disk_gives_one_line_and_the_job_resumes(batch, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        ran = batch()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert ran.status == 1
    assert "cannot write" in ran.err.splitlines()[-1]
    assert batch().status == 0
    assert len(answers(tmp_path / "out.jsonl")) == 70


def test_resuming_holds_no_rows(tmp_path):
    row = json.dumps({"format": 2, "job": "j", "line": 0, "text": "x" * 500})
    rows = (row.replace('"line": 0', f'"line": {line}') + "\n" for line in range(10_000))
    (tmp_path / "out").write_text("".join(rows))
    tracemalloc.start()
    with closing(Output(tmp_path / "out", JsonLines([Stamp(2, "j")]))) as output:
        peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(output.done), peak < 500_000) == (10_000, True)


def written(path):
    def refuse(constant):
        raise ValueError(constant)

    return [json.loads(line, parse_constant=refuse) for line in path.read_text().splitlines()]


def cells(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_the_last_line_counts_the_rows_and_the_status_tells_of_failures(batch, tmp_path):
    assert batch().err.splitlines()[-1].endswith("cut off, 2 failed")
    strict = batch("--strict")
    assert (strict.status, "70 of them were there already" in strict.err) == (1, True)
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "x" * 600}))
    ran = batch(output="long")
    assert (ran.status, ran.err.splitlines()[-1]) == (1, "1 rows: 0 answered, 0 cut off, 1 failed")
    (tmp_path / "in.jsonl").write_text('{"text": "a"}')
    assert "line 1: a row must" in batch(output="none").err
    assert "column txet" in batch("--column", "text", "--keep", "txet", output="none").err


def test_a_rows_own_settings_and_columns(batch, llm, tmp_path):
    own = {"max_tokens": 9, "temperature": 1, "seed": 4}
    rows = [
        {"prompt": "a", "custom_id": "c", "text": "t", "id": float("nan"), **own},
        {"prompt": "a", "response_format": {"type": "choice", "choice": ["yes"]}},
        {"prompt": "a", "temperature": "warm", "id": [1e999]},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    batch("--keep", "text,prompt")
    first, second, third = written(tmp_path / "out.jsonl")
    assert first["text"] == llm.generate("a", **own).text
    assert [first[key] for key in ("custom_id", "input_text", "prompt", "id")] == [
        "c",
        "t",
        "a",
        "NaN",
    ]
    assert (second["text"], "temperature" in third["error"]) == ("yes", True)


def test_an_openai_batch_file_gives_an_openai_batch_result(batch, llm, tmp_path):
    chat = [{"role": "user", "content": "hi"}]
    bodies = {
        "/v1/chat/completions": {"model": "gpt-4o", "messages": chat, "n": 2, "max_tokens": 7},
        "/v1/completions": {"prompt": "hi"},
        "/v1/responses": {"input": "hi", "max_output_tokens": 7},
        "/v1/embeddings": {"input": "hi"},
    }
    rows = [
        {"custom_id": url, "method": "POST", "url": url, "body": b} for url, b in bodies.items()
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert "0 answered, 3 cut off, 1 failed" in batch(raw=False).err
    results, expected = written(tmp_path / "out.jsonl"), llm.generate(chat, max_tokens=7).text
    assert [row["custom_id"] for row in results] == list(bodies)
    first, second, third = (row["response"]["body"] for row in results[:3])
    assert openai.types.chat.ChatCompletion(**first).choices[1].message.content == expected
    assert second["choices"][0]["text"] == llm.generate("hi", max_tokens=5).text
    assert openai.types.responses.Response(**third).output_text == expected
    assert (results[0]["error"], results[3]["response"]) == (None, None)
    assert "/v1/embeddings" in results[3]["error"]["message"]
    batch(output="out.csv", raw=False)
    assert [row["custom_id"] for row in cells(tmp_path / "out.csv")] == list(bodies)
    assert "asks for 2 answers" in cells(tmp_path / "out.csv")[0]["error"]


@pytest.mark.parametrize("cut", [0, 2, 40, 3000, 3001, -1, -3, None])
def test_a_killed_spreadsheet_resumes_to_the_same_bytes(batch, tmp_path, cut):
    output = tmp_path / "out.csv"
    batch("--keep", "prompt", output=output)
    expected = output.read_bytes()
    assert [row["prompt"] for row in cells(output)][-1] == "row 69"
    output.write_bytes(expected[:cut])
    assert batch("--keep", "prompt", output=output).status == 0
    assert output.read_bytes() == expected
    assert "holds something else" in batch("--keep", "prompt", "--seed", 1, output=output).err
    assert output.read_bytes() == expected


def test_a_spreadsheets_text_stays_text(tmp_path):
    texts = ["=1+1", "- item", " @a", "'quoted", 'two\r\n"lines"\n', "日本語\0"]
    for start in (0, 6):
        with closing(Output(tmp_path / "out.csv", Spreadsheet([Stamp(2, "j")], []))) as output:
            assert len(output.done) == start
            for line, text in enumerate(texts, start):
                output.write({"line": line, "id": text, "text": text})
    expected = ["'=1+1", "'- item", "' @a", "''quoted", *texts[4:]]
    assert [(row["id"], row["text"]) for row in cells(tmp_path / "out.csv")] == 2 * [
        (e, e) for e in expected
    ]


def test_prompts_on_standard_input(command, target, tmp_path):
    flags = ["-", "-o", tmp_path / "out", "-m", target, "--max-tokens", 2]
    table = b'id,prompt\n1,"a\nb"\n2,c\n'
    assert "give --format" in command("batch", *flags, stdin=table).err
    assert "2 rows" in command("batch", *flags, "--format", "csv", stdin=table).err


def write(tmp_path, *rows):
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))


def request(url, **body):
    return {"custom_id": "c", "url": f"/v1/{url}", "body": body}


CHAT = [{"role": "user", "content": "hi"}]
CHATS = [
    {"prompt": "hi"},
    {"messages": CHAT},
    request("chat/completions", messages=CHAT),
    request("responses", input="hi"),
    request("responses", input=CHAT),
]


@pytest.fixture
def requests(monkeypatch):
    """The prompt and the options of each request that is built, but the command's own check."""
    built, build = [], RequestBuilder.build

    def spy(builder, prompt, options, **more):
        built.extend([(prompt, options)] * (prompt != [0]))
        return build(builder, prompt, options, **more)

    monkeypatch.setattr(RequestBuilder, "build", spy)
    return built


def test_every_flag_reaches_every_shape_of_row(batch, requests, tmp_path):
    (tmp_path / "guess").write_text("guess")
    (tmp_path / "schema").write_text('{"type": "integer"}')
    given = {
        "max_tokens": 3,
        "temperature": 0.5,
        "top_k": 9,
        "top_p": 0.9,
        "min_p": 0.1,
        "seed": 2,
        "repetition_penalty": 1.1,
        "presence_penalty": 0.2,
        "frequency_penalty": 0.3,
        "stop": "!",
        "logit_bias": '{"5": 1}',
        "chat_template_kwargs": '{"a": 1}',
        "schema": tmp_path / "schema",
        "prediction": tmp_path / "guess",
        "verify": "rejection",
        "think_tokens": 4,
    }
    own = {name: given[name] for name in vars(SamplingFlags({})).keys() - {"settings"}}
    settings = {name: given[name] for name in given.keys() - own.keys()} | {"ignore_eos": True}
    assert {*settings, "think", "response_format"} == declared(Options, Place.FLAG).keys()
    flags = [each for name, v in given.items() for each in (f"--{name.replace('_', '-')}", v)]
    write(tmp_path, *CHATS)
    batch(*flags, "--ignore-eos", "--system", "s", raw=False)
    settings |= {"stop": ["!"], "logit_bias": {5: 1}, "chat_template_kwargs": {"a": 1}}
    expected = SamplingFlags(settings, **own).options()
    assert len(requests) == len(CHATS)
    for prompt, options in requests:
        assert {name: options[name] for name in expected} == expected
        assert [(each["role"], each["content"]) for each in prompt] == [
            ("system", "s"),
            ("user", "hi"),
        ]


def test_a_rows_own_settings_come_before_the_flags_under_any_name(batch, requests, tmp_path):
    own = {"max_completion_tokens": 2, "logit_bias": {"7": 1}, "chat_template_kwargs": {"b": 2}}
    write(
        tmp_path,
        {"prompt": "hi", "system": "own", "repetition_penalty": 1.5, **own},
        request("responses", input="hi", instructions="own", repeat_penalty=1.5, **own),
        request("responses", input="hi") | {"system": "own", "repetition_penalty": 1.5, **own},
    )
    flags = ["--system", "s", "--repetition-penalty", 1.1, "--chat-template-kwargs", '{"a": 1}']
    assert "Rows set their own chat_template_kwargs, " in batch(*flags, raw=False).err
    names = ("max_tokens", "repetition_penalty", "logit_bias", "chat_template_kwargs")
    assert [[prompt[0]["content"], *map(options.get, names)] for prompt, options in requests] == [
        ["own", 2, 1.5, {7: 1}, {"a": 1, "b": 2}]
    ] * 3


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ({"messages": CHAT}, ["--raw"]),
        ({"prompt": "hi", "system": "s"}, ["--raw"]),
        (request("responses", input="hi"), ["--raw"]),
        (request("completions", prompt="hi"), ["--system", "s"]),
        (request("completions", prompt="hi"), ["--think"]),
        ({"prompt": "hi"}, ["--chat-template-kwargs", '{"a": 1}', "--raw"]),
    ],
)
def test_a_flag_that_cannot_reach_a_row_is_refused(batch, tmp_path, row, flags):
    write(tmp_path, row)
    ran = batch(*flags, raw=False)
    assert (ran.status, flags[0] in ran.err, "line 1" in ran.err) == (1, True, True)
    assert not (tmp_path / "out.jsonl").exists()


def test_a_bad_row_keeps_its_id(batch, tmp_path):
    unknown = request("embeddings", input="a") | {"id": "c"}
    write(tmp_path, {"id": "a", "prompt": ""}, {"id": "b", "prompt": "x" * 600}, unknown)
    batch(raw=False)
    assert [(row["id"], bool(row["error"])) for row in written(tmp_path / "out.jsonl")] == [
        (name, True) for name in "abc"
    ]


def test_an_output_that_cannot_be_resumed_or_written_is_refused(batch, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in batch(output="pipe").err
    assert "JSON Lines or a .csv" in batch(output="out.xlsx").err

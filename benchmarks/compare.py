"""Foretell against OpenVINO GenAI, llama.cpp and transformers, and against its own plain decoding.

Run setup_peers.sh first, and leave the machine alone: all the suites take some hours on two
cores. Each suite's figures are added to the results file as it ends.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import files
import unpaired
from engines import TARGET
from suites import SUITES, Setup
from timing import Case, table
from transformers import AutoTokenizer

from foretell.bench.cases import WARM_UP, load_cases, spread

# Spec-Bench's other categories are those of MT-Bench, and count as one task.
TASKS = ("translation", "summarization", "qa", "math_reasoning", "rag")


def main() -> None:
    suites = {suite.__name__: suite for suite in (*SUITES, *unpaired.SUITES, *files.SUITES)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder given to setup_peers.sh")
    parser.add_argument("prompts", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--suites", "--heats", nargs="*", choices=suites, default=list(suites))
    parser.add_argument("--tasks", nargs="+", default=["chat", *TASKS])
    parser.add_argument("--per-task", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--results", type=Path, default=Path("results.json"))
    parser.add_argument(
        "--fork",
        nargs="+",
        action="append",
        default=[],
        metavar=("COMMAND", "FLAGS"),
        help="a program like llama-server, with its own flags, to race on GGUF files; then "
        "each of its speculative settings to try",
    )
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(TARGET)

    def chat(text: str) -> list[int]:
        messages = [{"role": "user", "content": text}]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    rows = load_cases(arguments.prompts, None)
    chats = spread([row for row in rows if row.task not in TASKS], arguments.per_task)
    rows = [replace(row, task="chat") for row in chats] + [r for r in rows if r.task in TASKS]
    articles = [row for row in rows if row.task == "summarization"][:30]
    rows = spread(rows, arguments.per_task * (len(TASKS) + 1))
    built_in = {row.task: row.content for row in load_cases(None, None)}
    tuning = [WARM_UP, *(built_in[task] for task in ("explain", "code", "summarize"))]
    setup = Setup(
        arguments.peers.resolve(),
        [
            Case(row.task, chat(row.content), row.content)
            for row in rows
            if row.task in arguments.tasks
        ],
        [Case(row.task, chat(row.content)) for row in articles],
        [Case("built in", chat(text), text) for text in tuning],
        arguments.max_tokens,
        chat,
        arguments.fork,
    )

    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    for name in arguments.suites:
        with setup.stack:
            results[name] = suites[name](setup)
        arguments.results.write_text(json.dumps(results))
    everyone = {
        name: own for suite in results.values() for name, own in suite["contenders"].items()
    }
    for name, suite in results.items():
        print(f"\n## {name}\n\n{table(suite, everyone)}")


if __name__ == "__main__":
    main()

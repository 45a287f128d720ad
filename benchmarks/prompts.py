"""What the suites ask. The prompts that are not Spec-Bench's are model-written."""

import json
from argparse import Namespace
from collections import defaultdict
from random import Random

from benchmarks.engines import Case, Foretell
from foretell.bench import cases

# Spec-Bench's other categories are those of MT-Bench, and count as the task "chat".
TASKS = ("chat", "translation", "summarization", "qa", "math_reasoning", "rag")
WARM_UP = Case("warm-up", cases.WARM_UP)
LONG_QUESTIONS = {
    "summary": ("summarization", "Summarize the texts above in detail."),
    "briefing": ("rag", "Write a briefing on the first subject above, for someone new to it."),
    "people": ("summarization", "Who are the main people above, and what did each one do?"),
}


def questions(flags: Namespace) -> dict[str, list[str]]:
    """By task, the first turn of each question that has an odd id."""
    if not flags.prompts:
        raise SystemExit("this suite needs --prompts, with the path of Spec-Bench's question.jsonl")
    by_task = defaultdict(list)
    for row in map(json.loads, flags.prompts.read_text("utf-8").splitlines()):
        if row["question_id"] % 2:
            task = row["category"] if row["category"] in TASKS else "chat"
            by_task[task].append(row["turns"][0])
    return by_task


def spec_bench(flags: Namespace, per_task: int) -> list[Case]:
    """Evenly spaced in each task. Tasks take turns, so a run that is stopped has some of each."""
    by_task = questions(flags)
    return [
        Case(task, texts[turn * len(texts) // per_task])
        for turn in range(per_task)
        for task, texts in by_task.items()
        if turn < len(texts)
    ]


def built_in(*tasks: str) -> list[Case]:
    """Short prompts of `foretell bench`."""
    texts = {row.task: row.content for row in cases.load_cases(None, None)}
    return [Case(task, texts[task]) for task in tasks]


def documents(flags: Namespace, tokenizer: Foretell) -> list[Case]:
    """Spec-Bench's long texts run together, with a question. No two share a text."""
    by_task, found = questions(flags), []
    for turn, (name, (task, question)) in enumerate(LONG_QUESTIONS.items()):
        texts = by_task[task][turn :: len(LONG_QUESTIONS)]
        joined = "\n\n".join(text.removeprefix("Summarize: ") for text in texts)
        tokens = tokenizer.call("encode", joined)
        if len(tokens) < flags.long_tokens:
            raise SystemExit(f"the texts of {task} give a document of only {len(tokens)} tokens")
        document = tokenizer.call("decode", tokens[: flags.long_tokens])
        found.append(Case(name, f"{document}\n\n{question}"))
    return found


def waves(flags: Namespace, count: int) -> list[list[str]]:
    """The shortest questions of "chat", one for each client."""
    texts = sorted(questions(flags)["chat"], key=len)[: count * flags.clients]
    if len(texts) < count * flags.clients:
        raise SystemExit(f"{len(texts)} questions are too few for {count} waves of clients")
    return [texts[turn::count] for turn in range(count)]


def random_digits(count: int) -> list[Case]:
    """They are sampled, since a greedy model soon repeats itself."""
    starts = Random(0).sample(range(10**8, 10**9), count)
    request = "Write 400 random digits on one line, with no pattern and nothing else. Begin with"
    return [Case("digits", f"{request} {start}.", temperature=1.2) for start in starts]

"""Two conversations that differ in meaning never have the same prompt.

A script is a conversation's meaning, and `spoken` is one of the many ways to send it. Scripts are
made of so few words, and each is so near to the one before, that any loss makes two prompts meet.
"""

import copy
import json
import random

import pytest

from foretell.chat import contents, listing, messages, probes, rendering

from chats import FAMILIES, calls, prompter, result, said

TEXTS = (["1"], ["2"], ["12"], ["1", "2"], ['"é"\\n'])  # each is a list of blocks
FIELDS = [
    {"harbour": {"type": "string"}},
    {"harbour": {"type": "integer"}},
    {"berth": {"type": "string"}},
    {"berth": {"type": "string", "pattern": "b"}},
    {"berth": {"anyOf": [{"type": "string"}, {"type": "integer"}]}},
    {"description": {"type": "string"}},
    {"description": {"type": "integer"}},
]
CHOICES = {
    "system": (None, *TEXTS),
    "fields": FIELDS,
    "text": (None, *TEXTS),  # beside the calls
    "ports": ([], ["1"], [1], ["1", "2"], ["2", "1"]),
    "results": [[a, b] for a in (None, *TEXTS[:4]) for b in (None, *TEXTS[:2]) if a or b],
    "reminder": (None, *TEXTS[:2]),
    "user": (None, *TEXTS),
}
HEAD, STEP = ("system", "fields"), ("text", "ports", "results", "reminder", "user")


def scripts(chance, count):
    def part(keys):
        return {key: chance.choice(CHOICES[key]) for key in keys}

    for n in range(count):
        if n % 20 == 0:
            first = [part(HEAD), *(part(STEP) for _ in range(chance.randint(1, 3)))]
        script = copy.deepcopy(first)
        changed = chance.choice(script)
        key = chance.choice(list(changed))
        changed[key] = chance.choice(CHOICES[key])
        yield script
        if len(script[-1]["ports"]) == 2:  # the same results, for the other calls
            yield [*script[:-1], script[-1] | {"results": script[-1]["results"][::-1]}]


def settled(step):
    """Without what is never sent: a step with no call is an answer and the user's reply."""
    if not step["ports"]:
        return step | {"text": step["text"] or ["1"], "user": step["user"] or ["1"], "results": []}
    results = step["results"][: len(step["ports"])]
    return step | {"results": results if any(results) else [["1"]]}


def spoken(head, steps, chance):
    def content(blocks):
        parts = [{"type": "text", "text": text} for text in blocks or ()]
        return blocks[0] if len(parts) == 1 and chance.random() < 0.5 else parts

    def system(blocks):
        return [said(chance.choice(["system", "developer"]), content(blocks))] if blocks else []

    turns = [*system(head["system"]), said("user", "Tides?")]
    for step in steps:
        ids = [f"call_{chance.getrandbits(40)}" for _ in step["ports"]]
        turns.append(calls(content(step["text"]), **dict(zip(ids, step["ports"], strict=True))))
        results = [result(i, content(r)) for i, r in zip(ids, step["results"], strict=True) if r]
        turns += chance.sample(results, len(results))
        turns += system(step["reminder"])
        turns += [said("user", content(step["user"]))] if step["user"] else []
    schema = {"type": "object", "properties": {"port": {"$ref": "#/$defs/Port"}}}
    schema["$defs"] = {"Port": {"type": "object", "properties": head["fields"]}}
    return turns, [{"name": "tides", "parameters": schema}]


def confusions(family):
    """Meanings that share a prompt, and how many meanings there were."""
    prompt, chance, meanings = prompter(FAMILIES[family]), random.Random(0), {}
    for head, *steps in scripts(chance, 300):
        steps = list(map(settled, steps))
        turns, tools = spoken(head, steps, chance)
        meanings.setdefault(prompt(*turns, tools=tools), set()).add(json.dumps([head, steps]))
    return [each for each in meanings.values() if len(each) > 1], len(
        set().union(*meanings.values())
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_conversations_that_differ_in_meaning_have_different_prompts(family):
    confused, count = confusions(family)
    assert not confused
    assert count > 200


@pytest.mark.parametrize(
    ("family", "faults"),
    [
        ("qwen", [(messages, "paired", list)]),
        ("mistral", [(contents, "joined", "".join)]),
        ("gemma", [(listing, "_facts", lambda schema: ())]),
        (
            "llama",
            [
                (probes.Probes, "takes_text_with_calls", True),
                (rendering, "first_lost", lambda *given: None),
            ],
        ),
    ],
    ids=["results as they came", "blocks glued", "references lost", "text lost unchecked"],
)
def test_a_planted_fault_is_found(family, faults, monkeypatch):
    for fault in faults:
        monkeypatch.setattr(*fault)
    assert confusions(family)[0]

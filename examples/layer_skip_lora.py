"""The target drafts for itself with some layers left out, and optionally a LoRA adapter."""

import argparse
import json
from pathlib import Path

import foretell

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("questions", type=Path, help="JSON Lines with a `question`, as in GSM8K")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--skip", type=int, nargs="+", default=[5, 7, 9, 11])
parser.add_argument("--adapter", help="a PEFT LoRA for the draft")
arguments = parser.parse_args()

lines = arguments.questions.read_text(encoding="utf-8-sig").split("\n")
chats = [
    [{"role": "user", "content": json.loads(line)["question"]}] for line in lines if line.strip()
]
draft = foretell.DraftModel("self", skip_layers=arguments.skip, adapter=arguments.adapter, gamma=4)
with foretell.load(arguments.model, draft=draft) as llm:
    stats = [out.stats for out in llm.generate_many(chats, max_tokens=96, temperature=0)]
for number, each in enumerate(stats, 1):
    print(f"question {number}: {each.accepted} of {each.drafted} accepted")
print(f"pass rate {sum(s.accepted for s in stats) / sum(s.drafted for s in stats):.0%}")

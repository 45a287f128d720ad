"""The draft runs on for as long as it is sure of itself. Watch each guess meet the target.

python examples/confidence_chat.py [TARGET DRAFT]
"""

import sys

import foretell

target, small = sys.argv[1:] or (
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)
messages = []
with foretell.load(target, draft=foretell.DraftModel(small, gamma=15, confidence=0.5)) as llm:
    for question in ("Write a Python function that adds two numbers.", "Now add a docstring."):
        messages.append({"role": "user", "content": question})
        for piece in llm.stream(messages, max_tokens=60, trace=True):
            verdicts = ", ".join(f"{guess.text!r} {guess.verdict}" for guess in piece.round.guesses)
            print(f"{piece.text!r:30} {verdicts}")
        messages.append({"role": "assistant", "content": piece.result.text})
        print(f"{piece.result.stats.accepted} of {piece.result.stats.drafted} accepted\n")

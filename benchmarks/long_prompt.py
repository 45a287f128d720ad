"""One very long prompt, read once: its speed, and that of decoding after it.

The drafted request comes first, so nothing has seen the prompt. The plain one then finds it in the
prefix cache, which saves minutes and does not touch its decode speed.
"""

import argparse
from pathlib import Path

from engines import THREADS, UNPAIRED

import foretell
from foretell.bench.cases import WARM_UP, load_cases

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompts", type=Path, help="Spec-Bench's question.jsonl")
parser.add_argument("--model", default=UNPAIRED)
parser.add_argument("--tokens", type=int, default=16_000)
parser.add_argument("--max-tokens", type=int, default=128)
arguments = parser.parse_args()


def answer(llm, text, **options):
    chat, count = [{"role": "user", "content": text}], arguments.max_tokens
    return llm.generate(chat, max_tokens=count, temperature=0, think=False, **options)


rows = load_cases(arguments.prompts, None)
articles = "\n\n".join(row.content for row in rows if row.task == "summarization")
with foretell.load(arguments.model, threads=THREADS, backend="native") as llm:
    models = llm._runtime.models
    document = llm.tokenizer.decode(llm.tokenizer.encode(articles)[: arguments.tokens])
    text = f"{document}\n\nSummarize the texts above in detail."
    answer(llm, WARM_UP)
    drafted = answer(llm, text)
    read = models.target.weight_bytes + models.target.cache_bytes
    plain = answer(llm, text, draft=None)
    bandwidth = models.processor.bandwidth(512 << 20, 6)

first = drafted.stats
print(
    f"{first.prompt_tokens} tokens of prompt at {first.prompt_tokens / first.prefill_seconds:.1f}"
)
plain_speed, drafted_speed = (
    (each.stats.new_tokens - 1) / each.stats.decode_seconds for each in (plain, drafted)
)
print(f"Plain: {plain_speed:.2f} tok/s, {read * plain_speed / bandwidth:.0%} of the bandwidth")
print(f"Drafted: {drafted_speed:.2f} tok/s. Same text: {drafted.tokens == plain.tokens}")

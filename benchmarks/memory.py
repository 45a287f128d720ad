"""64 requests at once under a budget that holds 4, and the first tokens of 8 choices against 1."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

from engines import SMALL, TARGET, Server, serve_command
from transformers import AutoTokenizer

from foretell.bench.cases import load_cases
from foretell.runtime.models import load_models
from foretell.settings.drafts import DraftModel

NEW_TOKENS = 24
PROMPT_TOKENS = 48  # so that each request grows into a second page


def crowd(words: list[int]) -> None:
    models = load_models(TARGET)
    draft, _ = models.load_draft(DraftModel(SMALL))
    weights = models.target.weight_bytes + draft.weight_bytes
    budget = 4 * models.target.new_cache().growth(PROMPT_TOKENS + NEW_TOKENS)
    del models, draft

    def ask(server: Server, seed: int) -> str:
        prompt = words[seed : seed + PROMPT_TOKENS]
        body = {"prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 1, "seed": seed}
        return json.load(server.post("/v1/completions", body | {"ignore_eos": True}))["choices"][0][
            "text"
        ]

    with (
        Server(serve_command(TARGET, "--cache-memory", budget)) as server,
        ThreadPoolExecutor(64) as pool,
    ):
        together = list(pool.map(ask, [server] * 64, range(64)))
        peak, set_aside = server.peak_bytes(), server.gauges()["preemptions"]
        same = sum(ask(server, seed) == text for seed, text in enumerate(together))
    print(f"{same} of 64 equal their solo texts, and {set_aside:.0f} times one was set aside")
    print(f"Peak {peak / 1e6:.0f} MB: {peak / (weights + budget):.3f} times weights and budget")


def choices(words: list[int]) -> None:
    with Server(serve_command(TARGET)) as server:
        for first, n in enumerate((1, 8), 1000):  # another first token, so nothing is cached
            body = {
                "prompt": [first, *(words * 20)[:1999]],
                "n": n,
                "temperature": 1,
                "stream": True,
            }
            start, begun = time.perf_counter(), set()
            with server.post("/v1/completions", body | {"max_tokens": 64}) as events:
                while len(begun) < n:
                    if (line := events.readline()).startswith(b"data: {"):
                        begun.add(json.loads(line[5:])["choices"][0]["index"])
            print(f"n={n}: every first token after {time.perf_counter() - start:.1f} s", flush=True)


if __name__ == "__main__":
    text = " ".join(row.content for row in load_cases(None, None))
    tokens = AutoTokenizer.from_pretrained(TARGET).encode(text)
    crowd(tokens)
    choices(tokens)

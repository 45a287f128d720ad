"""One engine in a process of its own: a JSON request on each line in, an answer on each line out.

    python worker.py KIND SETTINGS

An answer has the new tokens and the seconds to the first of them and to the last, or is an error.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

Run = Callable[[list[int], int, dict[str, Any]], tuple[list[int], float, float]]


def foretell(threads: int, **settings: Any) -> Run:
    from foretell import DraftModel, Lookup
    from foretell.runtime.models import load_models
    from foretell.runtime.runtime import EngineConfig, Runtime

    runtime = Runtime(
        load_models(threads=threads, device="cpu", **settings), None, None, EngineConfig()
    )

    def part(draft: Any) -> Any:
        if isinstance(draft, dict):
            return DraftModel(**draft) if "model" in draft else Lookup(**draft)
        return draft

    def run(prompt: list[int], count: int, options: dict[str, Any]) -> Any:
        runtime.forget(text=options.pop("forget", False))
        options["draft"] = list(map(part, options.get("draft", [])))
        job = runtime.job(prompt, {"max_tokens": count, "seed": 0, **options})
        start = time.perf_counter()
        runtime.scheduler.submit([job])
        arrivals = [(time.perf_counter() - start, piece) for piece in runtime.pieces(job)]
        return arrivals[-1][1].result.tokens, arrivals[0][0], arrivals[-1][0]

    return run


def openvino(threads: int, model: str, draft: str | None = None) -> Run:
    import numpy as np
    import openvino as ov
    import openvino_genai as genai

    properties = {"INFERENCE_NUM_THREADS": threads}
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = False, 2048
    drafting = {"draft_model": genai.draft_model(draft, "CPU", **properties)} if draft else {}
    pipeline = genai.LLMPipeline(model, "CPU", scheduler_config=scheduler, **drafting, **properties)

    def run(prompt: list[int], count: int, options: dict[str, Any]) -> Any:
        config = pipeline.get_generation_config()
        config.update_generation_config(max_new_tokens=count, **options)
        start = time.perf_counter()
        result = pipeline.generate(ov.Tensor(np.array([prompt], np.int64)), config)
        seconds = time.perf_counter() - start
        return list(result.tokens[0]), result.perf_metrics.get_ttft().mean / 1000, seconds

    return run


def transformers(threads: int, model: str, draft: str) -> Run:
    import copy

    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(threads)
    target, assistant = map(AutoModelForCausalLM.from_pretrained, (model, draft))
    defaults = assistant.generation_config
    own, other = map(AutoTokenizer.from_pretrained, (model, draft))

    class Clock(list[float]):
        """A streamer. The first call carries the prompt."""

        def put(self, tokens: object) -> None:
            self.append(time.perf_counter())

        def end(self) -> None:
            pass

    def run(prompt: list[int], count: int, options: dict[str, Any]) -> Any:
        if "assistant" in options:
            assistant.generation_config = copy.deepcopy(defaults)
            assistant.generation_config.update(**options.pop("assistant"))
            options["assistant_model"] = assistant
            if len(own) != len(other):
                options |= {"tokenizer": own, "assistant_tokenizer": other}
        torch.manual_seed(0)
        ids, clock, start = torch.tensor([prompt]), Clock(), time.perf_counter()
        out = target.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            streamer=clock,
            **options,
        )
        return out[0, len(prompt) :].tolist(), clock[1] - start, time.perf_counter() - start

    return run


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever an engine prints goes to standard error
    kinds = {kind.__name__: kind for kind in (foretell, openvino, transformers)}
    run = kinds[sys.argv[1]](**json.loads(sys.argv[2]))
    for line in sys.stdin:
        try:
            answer = run(*json.loads(line))
        except RuntimeError as error:  # as transformers' drafts with another tokenizer can raise
            answer = str(error)
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()

"""The compiled path's timings on random weights. It downloads nothing.

The models have the shapes of Qwen2.5-7B and 0.5B, and need about 20 GB of the GPU's memory. Random
weights say nothing of acceptance, so the speculative speed is modelled: real rounds are timed, and
each is credited with the tokens that a stated rate of acceptance would give.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import tokenizers
import torch
import transformers

import foretell
from benchmarks.page import Table
from benchmarks.shapes import median_seconds, prompted, run_tree
from benchmarks.worker import recorded
from foretell.backends.torch.compiled import CompiledModel
from foretell.core.protocols import Step
from foretell.core.tree import Tree

FIELDS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "tie_word_embeddings",
)  # fmt: skip
QWEN = (152_064, 3584, 18_944, 28, 28, 4, False), (151_936, 896, 4864, 24, 14, 2, True)
TINY = (512, 128, 256, 2, 4, 2, False), (512, 64, 128, 1, 2, 1, True)
PROMPT, NEW, GAMMA = list(range(1, 129)), 96, 5
ACCEPTANCE = 0.7  # of each drafted token


def random_model(shape: Sequence[int], device: str) -> Any:
    config = transformers.Qwen2Config(**dict(zip(FIELDS, shape, strict=True)))
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def numbers_tokenizer() -> Any:
    words = tokenizers.models.WordLevel({str(n): n for n in range(512)}, unk_token="0")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))


def bandwidth(device: str) -> float:
    data = torch.ones(1 << (30 if device == "cuda" else 26), device=device)
    return data.nbytes / median_seconds(lambda: data.sum().item())


def pass_seconds(model: CompiledModel, rows: int) -> float:
    return median_seconds(partial(run_tree, model, prompted(model), rows))


def transformers_speed(module: Any) -> float:
    ids = torch.tensor([PROMPT], device=module.device)

    def seconds(count: int) -> float:
        options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
        return median_seconds(lambda: module.generate(ids, **options).tolist(), 3)

    return (NEW - 1) / (seconds(NEW) - seconds(1))


def chains_match_plain(model: CompiledModel, plain_rows: int) -> str:
    """Whether chains of 8 give the very logits of plain decoding that is padded to these rows."""
    cache, tokens, plain = prompted(model), [1], []
    for _ in range(NEW):
        roots = Tree((tokens[-1], *[0] * (plain_rows - 1)), (-1,) * plain_rows)
        plain.append(model.forward([Step(cache, roots, plain_rows)])[0].values[0])
        tokens.append(int(plain[-1].argmax()))
        cache.keep([0])
    cache, chained = prompted(model), []
    for start in range(0, NEW, 8):
        chained += model.forward([Step(cache, Tree.chain(tokens[start : start + 8]), 8)])[0].values
        cache.keep(range(8))
    pairs = list(zip(plain, chained, strict=True))
    same_token = sum(bool(a.argmax() == b.argmax()) for a, b in pairs)
    same_bits = sum(torch.equal(a, b) for a, b in pairs)
    return f"the same token at {same_token} of {NEW} places, the same logits at {same_bits}"


def figures(device: str) -> Iterator[tuple[str, str]]:
    large, small = (random_model(shape, device) for shape in (QWEN if device == "cuda" else TINY))
    tokenizer = numbers_tokenizer()
    chain = foretell.DraftModel(small, tokenizer=tokenizer, gamma=GAMMA)
    with foretell.load(large, tokenizer=tokenizer, draft=chain, compile=True) as llm:

        def stats(**options: Any) -> foretell.Stats:
            """Of the second run, when its graphs have been captured."""
            runs = [llm.generate(PROMPT, max_tokens=NEW, ignore_eos=True, **options) for _ in "12"]
            return runs[-1].stats

        with recorded(CompiledModel) as passes:
            llm.generate(PROMPT, max_tokens=2 * GAMMA, ignore_eos=True)
        target, draft = dict.fromkeys(each.model for each in passes)
        seconds = {rows: pass_seconds(target, rows) for rows in (1, 8, 16, 32, 64)}
        for rows, each in seconds.items():
            yield f"A pass of {rows} rows", f"{each * 1000:.2f} ms, {each / seconds[1]:.2f}x"
        step = pass_seconds(draft, 1)
        yield "A draft's step", f"{step * 1000:.2f} ms, {step / seconds[1]:.2f} of a pass"

        plain, theirs = stats(draft=None).tokens_per_second, transformers_speed(large)
        limit = bandwidth(device) / (target.weight_bytes - target.embeddings.nbytes)
        yield "Plain", f"{plain:.1f} tok/s, {plain / limit:.0%} of the bandwidth"
        yield "transformers", f"{theirs:.1f} tok/s, so plain is {plain / theirs:.2f}x"
        rounds, tokens = stats(), sum(ACCEPTANCE**depth for depth in range(GAMMA + 1))
        modelled = tokens * rounds.target_passes / rounds.decode_seconds
        yield (
            f"Modelled, with chains of {GAMMA} accepted at {ACCEPTANCE:.0%} a token",
            f"{modelled:.1f} tok/s, {modelled / plain:.2f}x plain",
        )
        yield "bf16 chains against plain decoding", chains_match_plain(target, 1)
        yield "The same, with plain padded to their size", chains_match_plain(target, 8)


def timings() -> Iterator[Table]:
    has_cuda = torch.cuda.is_available()
    machine = torch.cuda.get_device_name() if has_cuda else ""
    for name, figure in figures("cuda" if has_cuda else "cpu"):
        print(f"{name}: {figure}")
        yield Table("cuda", [{"What": name, "Figure": figure}], "", has_cuda, machine)

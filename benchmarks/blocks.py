"""What a published block drafter would cost here, on random weights in its shapes."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from statistics import median
from types import SimpleNamespace

from benchmarks import shapes
from benchmarks.page import Table
from foretell.architectures.block_heads import block_head
from foretell.backends.native.block_head import NativeBlockHead
from foretell.backends.native.head_weights import HeadWeights
from foretell.backends.native.model import NativeModel
from foretell.core.protocols import Step
from foretell.core.tree import Tree
from foretell.drafters.shortlist import Shortlist

TARGET, HEAD = "Qwen3.5-4B", "Qwen3.5-4B-DFlash"
TOKENS_A_PASS = 5  # as its authors report
SLOTS = (7, 15)
SHORTLIST_SHARE = 1 / 3  # of the vocabulary, as for English with SmolLM2's


def blocks(flags: Namespace) -> Iterator[Table]:
    """A DFlash block and its target's pass on random weights, and the speed-up that they imply."""
    target, head = _load(flags.threads)
    cache, keys, taps = target.new_cache(), head.new_cache(), head.taps
    (logits,) = target.forward([Step(cache, Tree.chain(shapes.tokens(128)), 0)], taps)
    keys.add(cache, logits, range(128))
    cache.keep(range(128))
    shortlist = Shortlist(head.vocab_size).mask
    shortlist[: int(SHORTLIST_SHARE * head.vocab_size)] = True

    def block(slots: int) -> None:
        """With the keys of the tokens that the last round accepted."""
        keys.add(cache, logits, range(TOKENS_A_PASS))
        head.forward(
            [Step(keys, Tree.chain([1, *[head.mask_token] * (slots - 1)]), slots, shortlist)]
        )
        keys.truncate(128)

    actions = {"plain": partial(shapes.run_tree, target, cache, 1)}
    for slots in SLOTS:
        actions[f"pass {slots}"] = partial(shapes.run_tree, target, cache, slots + 1, taps)
        actions[f"block {slots}"] = partial(block, slots)
    timings = defaultdict(list)
    for _ in range(flags.repeats or 9):
        for name, action in actions.items():
            timings[name].append(shapes.seconds_of(action))
    ms = {name: 1000 * median(each) for name, each in timings.items()}
    rows = [
        {
            "Slots": str(slots),
            "A block, ms": f"{ms[f'block {slots}']:.0f}",
            "The target's pass over it, ms": f"{ms[f'pass {slots}']:.0f}",
            "A plain pass, ms": f"{ms['plain']:.0f}",
            f"Estimate at {TOKENS_A_PASS} tokens a pass": "{:.2f}x".format(
                TOKENS_A_PASS * ms["plain"] / (ms[f"block {slots}"] + ms[f"pass {slots}"])
            ),
        }
        for slots in SLOTS
    ]
    yield Table("blocks", rows, "Medians, after 128 tokens.")


def _load(threads: int) -> tuple[NativeModel, NativeBlockHead]:
    target, config = shapes.native_model(TARGET, threads), shapes.config_of(HEAD)
    checkpoint = SimpleNamespace(config=config, settings=config.to_dict(), holds=lambda _: False)
    head = block_head(checkpoint, target.weights.description)
    weights = HeadWeights(HEAD, head, shapes.RandomSource(), target, None)
    return target, NativeBlockHead(weights, None)

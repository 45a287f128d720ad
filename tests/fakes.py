"""A model that is a plain function of its history, and drafters that follow a script."""

import itertools
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from weakref import WeakSet

import numpy as np

from foretell.backends.native.logits import NativeLogits
from foretell.backends.native.model import new_processor
from foretell.chat.parser import PLAIN_TEXT
from foretell.core.budget import Budget
from foretell.core.prefixes import PrefixCache
from foretell.drafters.calibration import Source
from foretell.drafters.drafter import Drafter
from foretell.drafters.model import LoadedDraft, ModelDrafter
from foretell.drafters.proposal import Vote
from foretell.engine.generation import Generation
from foretell.engine.request import Request
from foretell.engine.round import Loop
from foretell.engine.scheduler import ModelQueue, Scheduler

PROCESSOR = new_processor(1)
SIZE = 26
CLOCK = SimpleNamespace(now=0.0)  # only fake models advance it


def scrambled(history, salt=0, size=SIZE):
    """Logits that depend on every token of the history."""
    seed = [hash(tuple(history)) % 2**32, salt]
    return 3 * np.random.default_rng(seed).standard_normal(size)


def nearly_scrambled(history):
    return scrambled(history) + 0.3 * scrambled(history, salt=1)


def reciting(text):
    """Logits that continue `text` by position."""
    return lambda history: 10 * np.eye(SIZE)[text[len(history) % len(text)]]


@dataclass(eq=False)
class FakeCache:
    """A token takes one byte."""

    tokens: list = field(default_factory=list)
    paths: list = field(default_factory=list)  # for each pending node, its tokens from a root
    live: WeakSet = field(default_factory=WeakSet)  # all the caches of its model

    def __post_init__(self):
        self.live.add(self)

    @property
    def length(self):
        return len(self.tokens)

    @property
    def nbytes(self):
        return self.length + len(self.paths)

    def growth(self, length):
        return max(0, length - self.nbytes)

    def keep(self, path):
        kept = [self.paths[node][-1] for node in path]
        assert [self.paths[node] for node in path] == [kept[: i + 1] for i in range(len(kept))]
        self.tokens[:], self.paths = self.tokens + kept, []

    def reusable(self, length):
        return length

    def checkpoint(self):
        pass

    def pin(self, lengths):
        pass

    def truncate(self, length):
        assert length <= self.length
        self.tokens[:], self.paths = self.tokens[:length], []

    def fork(self, length):
        return FakeCache(self.tokens[:length], live=self.live)


@dataclass
class FakeModel:
    logits_after: object = scrambled
    vocab_size: int = SIZE
    context: int = 1000
    takes_trees: bool = True
    device = "cpu"
    is_recurrent, is_dense = False, True
    weight_bytes: int = 1
    passes: list = field(default_factory=list)  # the rows of each
    live: WeakSet = field(default_factory=WeakSet)  # its caches
    texts: list = field(default_factory=list)  # the tokens that each new cache comes to hold
    seconds: float = 0.1  # of a pass, on CLOCK
    free_rows: int = 16

    @property
    def cache_bytes(self):
        return sum(cache.nbytes for cache in self.live)

    def free_memory(self):
        return 1 << 40

    def new_cache(self):
        self.texts.append([])
        return FakeCache(self.texts[-1], live=self.live)

    def forward(self, steps, taps=()):
        self.passes.append(sum(len(step.tree) for step in steps))
        CLOCK.now += self.seconds * max(1, self.passes[-1] / self.free_rows)
        return [self._run(*step[:3]) for step in steps]

    def _run(self, cache, tree, scored):
        for token, parent in zip(tree.tokens, tree.parents, strict=True):
            assert 0 <= token < self.vocab_size
            assert self.takes_trees or parent == len(cache.paths) - 1
            cache.paths.append([*(cache.paths[parent] if parent >= 0 else []), token])
            assert cache.length + len(cache.paths[-1]) <= self.context
        paths = cache.paths[len(cache.paths) - scored :]
        rows = [self.logits_after(cache.tokens + path) for path in paths]
        return NativeLogits(PROCESSOR, np.array(rows, np.float32))


class Letters:
    """A tokenizer in which 0 is "a"."""

    def decode(self, tokens, special=False):
        return "".join(chr(ord("a") + token) for token in tokens)


class Scripted(Drafter):
    """Each round takes the next pattern: "rrw" is two right tokens and then a wrong one."""

    fixed = True

    def __init__(self, truth, *patterns):
        self.sources = (Source("script"),)
        self._truth = truth  # the prompt and the right output
        self._patterns = itertools.cycle(patterns)
        self._served = set()

    def extend(self, proposal, floor):
        if proposal in self._served:
            return
        self._served.add(proposal)
        node, future = proposal.root, [*self._truth[proposal.length :], *[0] * 99]
        for letter, right in zip(next(self._patterns), future, strict=False):
            token = right if letter == "r" else (right + 1) % SIZE
            proposal.vote(node, self.sources[0], [Vote(token, 1.0, None)], keep=True)
            if not (node := node.children.get(token)):
                break
            proposal.required.setdefault(self.sources[0], []).append(node)


def drafting(model, size=0.02, budget=None, **settings):
    """`size` is its cost over a default target's."""
    model.seconds = 0.1 * size
    return ModelDrafter(LoadedDraft(model, size, 0, budget or Budget()), **settings)


def new_loop(target, budget=None, prefix_bytes=0):
    return Loop(target, PrefixCache(target.new_cache, prefix_bytes), budget or Budget())


def new_request(drafters, prompt=(1, 2, 3), max_tokens=30, **settings):
    return Request(
        prompt=tuple(prompt),
        parser=PLAIN_TEXT,
        drafters=drafters,
        max_tokens=max_tokens,
        **settings,
    )


def new_generation(drafters, prompt=(1, 2, 3), max_tokens=30, vocab_size=SIZE, **settings):
    return Generation(new_request(drafters, prompt, max_tokens, **settings), Letters(), vocab_size)


def new_scheduler(loop, max_batch):
    """With a function that submits requests to that loop."""
    scheduler = Scheduler(max_batch)
    return scheduler, join(scheduler, loop)


def join(scheduler, loop):
    scheduler.add(queue := ModelQueue(loop, Letters(), SIZE))
    return partial(scheduler.submit, queue)


def finish(loop, generation):
    while not generation.finish_reason:
        loop.run_round([generation])
        if generation.error:
            raise generation.error
    loop.caches.release(generation)
    return generation.take_piece().result


def generate(target, *drafters, **settings):
    generation = new_generation(drafters, vocab_size=target.vocab_size, **settings)
    return finish(new_loop(target), generation)


def outcome(result):
    return result.tokens, result.text, result.finish_reason, result.logprobs, result.top_logprobs

"""The same-text promise, at the level of a pass."""

import numpy as np

from foretell.core.protocols import Step
from foretell.core.tree import Tree

import tiny


def random_tree(random, count):
    parents = [
        int(random.integers(max(-1, node - random.choice([1, 3, 99])), node))
        for node in range(count)
    ]
    return Tree(tuple(random.integers(0, 256, count).tolist()), tuple(parents))


def path_to(tree, node):
    return [*path_to(tree, tree.parents[node]), node] if node >= 0 else []


def check_trees(model, plain, seed, rounds):
    """Batches of random trees, against one token at a time."""
    random = np.random.default_rng(seed)
    caches, plain_caches = ([each.new_cache() for _ in range(3)] for each in (model, plain))

    def decode(cache, token):
        logits = plain.forward([Step(cache, Tree.chain([token]), 1)])[0].values[0]
        cache.keep([0])
        return logits.tobytes()

    for index in range(rounds):
        sizes = random.integers(1, 70, 3)
        trees = [
            random_tree(random, n) if index else Tree.chain(tiny.random_tokens(n)) for n in sizes
        ]
        outputs = model.forward([Step(c, t, len(t)) for c, t in zip(caches, trees, strict=True)])
        for own, (tree, logits) in enumerate(zip(trees, outputs, strict=True)):
            for leaf in (*random.integers(0, len(tree), 2), len(tree) - 1):
                fork = plain_caches[own].fork(plain_caches[own].length)
                for node in path_to(tree, leaf):
                    assert decode(fork, tree.tokens[node]) == logits.values[node].tobytes()
            caches[own].keep(path_to(tree, leaf))
            plain_caches[own] = fork

"""The torch model with its pass compiled, so that a GPU does not wait for the host's launches."""

from collections.abc import Sequence

import numpy as np
import torch

from foretell.backends.torch.cache import TorchCache
from foretell.backends.torch.graphs import Graph
from foretell.backends.torch.masks import as_masks, lay_out
from foretell.backends.torch.model import TorchModel
from foretell.backends.torch.probes import agree, started
from foretell.backends.torch.static_cache import StaticCache, StaticCacheView
from foretell.core.errors import ForetellError, explained
from foretell.core.protocols import Step
from foretell.core.tree import Tree

SIZES = (1, 16, 64)  # rows; a tree is padded to the next, or run in parts of the last
_LEAST_SPAN, _MOST_SLOTS = 256, 16_384  # a longer sequence goes on uncompiled
_MOST_GRAPHS = 256  # of one function, over all the models of a process


def _span(slots: int) -> int:
    return max(_LEAST_SPAN, 1 << (slots - 1).bit_length())


class CompiledModel(TorchModel):
    """Each size is compiled once, on loading, for any span of slots. Spans are powers of two, and
    each size and span becomes a CUDA graph when it is first needed."""

    _static: StaticCache | None = None

    def _prepare(self) -> None:
        refusal = f"{self.name} cannot be compiled"
        if not self.takes_trees:
            raise ForetellError(f"{refusal}: it does not take a 4-D attention mask")
        if any(weights.device != self.embeddings.device for weights in self.module.parameters()):
            raise ForetellError(f"{refusal}: it is spread over several devices")
        steps = [Step(started(self), Tree.chain([7] * size), 1) for size in SIZES]
        expected = [self.forward([step._replace(cache=started(self))]) for step in steps]
        like = started(self)
        assert isinstance(like, TorchCache)
        with explained(refusal), torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS):
            self._static = StaticCache(like, _span(min(self.context, _MOST_SLOTS)))
            self._compiled = torch.compile(self._pass, fullgraph=True, dynamic=False)
            self._graphs: dict[tuple[int, int], Graph[torch.Tensor]] = {}
            for step, (eager,) in zip(steps, expected, strict=True):
                if not agree(eager.values, self.forward([step])[0].values, self.embeddings.dtype):
                    raise ForetellError(f"{refusal}: its logits would change")

    def _run(self, cache: TorchCache, tree: Tree, scored: int) -> torch.Tensor:
        if self._static is None:
            return super()._run(cache, tree, scored)
        if cache.used + len(tree) + SIZES[-1] > self._static.slots:
            self._static.unload()
            return super()._run(cache, tree, scored)
        self._static.load(cache)
        parts = []
        for start in range(0, len(tree), SIZES[-1]):
            part = slice(start, start + SIZES[-1])
            logits = self._run_part(cache, tree.tokens[part], tree.parents[part])
            parts.append(logits[max(0, len(tree) - scored - start) :].clone())
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _run_part(
        self, cache: TorchCache, tokens: Sequence[int], parents: Sequence[int]
    ) -> torch.Tensor:
        """The padding is roots, which no node sees and whose slots the next pass overwrites."""
        size = next(size for size in SIZES if size >= len(tokens))
        padding, first, span = size - len(tokens), cache.used, _span(cache.used + size)
        cache.parents = [*cache.parents, *parents]
        positions, visible = lay_out(
            cache.length, cache.parents + [-1] * padding, size, self.windows, span
        )
        nodes = np.array([[*tokens, *[0] * padding], positions, range(first, first + size)])
        if (size, span) not in self._graphs:
            inputs = [torch.tensor(each, device=self.device) for each in (nodes, visible)]
            torch._dynamo.mark_dynamic(inputs[1], 2)
            self._graphs[size, span] = Graph(self._compiled, inputs)
        return self._graphs[size, span](nodes, visible)[: len(tokens)]

    def _pass(self, nodes: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
        """`nodes` is [token, position or slot][row], and `visible` [kind of layer][row][slot]."""
        assert self._static is not None
        logits: torch.Tensor = self.module(
            input_ids=nodes[0:1],
            position_ids=nodes[1:2],
            attention_mask=as_masks(visible, self.windows, self.embeddings.dtype),
            use_cache=True,
            **{self._cache_argument: StaticCacheView(self._static, nodes[2], visible.shape[-1])},
        ).logits[0]
        return logits.float()

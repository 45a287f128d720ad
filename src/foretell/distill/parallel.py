"""Training a draft to guess a block in one pass, as in PARD (An and others, 2025).

After any token of the answer may hang a chain of mask tokens. The nth of them is to guess the token
that comes n places later than the usual guess. The text and all its chains are one tree, which one
pass runs.
"""

import random
from collections.abc import Iterable, Sequence

import torch

from foretell.backends.layers import LayerChoice
from foretell.backends.torch.masks import as_masks, lay_out, windows_of
from foretell.checkpoints.adapter import Adapter
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.distill.evaluation import Evaluation, replay
from foretell.distill.examples import Example
from foretell.distill.loss import cross_entropy, loss
from foretell.distill.trainer import Trainer

# PARD's conditional drop: the chains that go one mask further are this share of those so far,
# since a late slot matters less often. The figures are its authors'.
_KEPT, _LEAST_KEPT = 0.7, 0.2


class ParallelTrainer(Trainer):
    def __init__(
        self,
        base: Checkpoint,
        layers: LayerChoice,
        start: Adapter | None,
        device: str,
        seed: int,
        mask_token: int,
        slots: int,
    ) -> None:
        super().__init__(base, layers, start, device, seed)
        self._seed, self._mask_token, self._slots = seed, mask_token, slots
        self._windows = windows_of(self._module.config.get_text_config())

    @torch.no_grad()
    def evaluate(self, examples: Iterable[Example], gamma: int) -> Evaluation:
        def hits(example: Example) -> list[list[bool]]:
            tokens, count = self._fitted(example)
            logits, guessed = self._run(tokens, [gamma] * count)
            blocks: list[list[bool]] = [[] for _ in range(count)]
            for (start, slot), guess in zip(guessed, logits.argmax(-1).tolist(), strict=True):
                blocks[start].append(guess == example.best[start + slot][0])
            return blocks

        return replay(map(hits, examples))

    def _loss(self, example: Example) -> tuple[torch.Tensor, int]:
        tokens, count = self._fitted(example)
        shuffler = random.Random(f"{self._seed} {self.steps}")  # so a job that resumes drops alike
        shares = [max(_KEPT**slot, _LEAST_KEPT) for slot in range(self._slots)]
        draws = (shuffler.random() for _ in range(count))
        logits, guessed = self._run(tokens, [sum(draw < s for s in shares) for draw in draws])
        best, logprobs = self._wanted(example, [start + slot for start, slot in guessed])
        first, later = logits.split([count, len(guessed) - count])
        total = count * loss(first, best[:count], logprobs[:count])
        return total + cross_entropy(later, best[count:], logprobs[count:]), len(guessed)

    def _run(
        self, tokens: Sequence[int], lengths: Sequence[int]
    ) -> tuple[torch.Tensor, list[tuple[int, int]]]:
        """Blocks of these lengths, one from each of the last tokens. Returns the slots' logits and,
        for each, its block's place counted from the answer's end, and its own place in that."""
        starts = range(-len(lengths), 0)
        parents, guessed = list(range(-1, len(tokens) - 1)), [(start, 0) for start in starts]
        for start, length in zip(starts, lengths, strict=True):
            for slot in range(1, min(length, -start)):
                parents.append(len(tokens) + start if slot == 1 else len(parents) - 1)
                guessed.append((start, slot))
        positions, visible = lay_out(0, parents, len(parents), self._windows, len(parents))
        device, dtype = self._module.device, self._module.dtype
        logits = self._logits(
            [*tokens, *[self._mask_token] * (len(parents) - len(tokens))],
            len(guessed),
            position_ids=torch.from_numpy(positions)[None].to(device),
            attention_mask=as_masks(torch.from_numpy(visible).to(device), self._windows, dtype),
        )
        return logits, guessed

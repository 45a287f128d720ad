"""How far a draft's guesses are from the target's."""

import torch
from torch.nn.functional import kl_div

_DIVERGENCE = 0.1
_RANKING = 0.6
_WARMTH = 2.5  # a temperature at which the runners-up count


def loss(logits: torch.Tensor, best: torch.Tensor, logprobs: torch.Tensor) -> torch.Tensor:
    """The draft's logits are [place, token]. The target's likeliest tokens are [place, rank].

    The main term is the chance that a sampled guess is rejected. It spends nothing on tokens that
    the draft has no hope of, so a little divergence is added, for a draft that starts with no hope
    of any. The order of the runners-up teaches something even where the best token is obvious.
    """
    draft, logprobs = _of_the_best(logits, best, logprobs)
    target = logprobs.softmax(-1)
    rejection = 1 - torch.minimum(draft.exp(), target).sum(-1).mean()
    divergence = kl_div(draft, target, reduction="batchmean")
    ranking = kl_div(
        (draft / _WARMTH).log_softmax(-1), (logprobs / _WARMTH).softmax(-1), reduction="batchmean"
    )
    return rejection + _DIVERGENCE * divergence + _RANKING * ranking


def cross_entropy(logits: torch.Tensor, best: torch.Tensor, logprobs: torch.Tensor) -> torch.Tensor:
    """Summed over places. It suits a guess past unseen tokens, whose doubts size a tree."""
    draft, logprobs = _of_the_best(logits, best, logprobs)
    return -(draft * logprobs.softmax(-1)).sum()


def _of_the_best(
    logits: torch.Tensor, best: torch.Tensor, logprobs: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The draft's log-probabilities of the target's likeliest tokens, and the target's."""
    # The target's output layer may be padded with ids that the draft lacks.
    logprobs = logprobs.masked_fill(best >= logits.shape[-1], torch.finfo(logprobs.dtype).min)
    draft = logits.log_softmax(-1, dtype=torch.float32)
    return draft.gather(-1, best.clamp(max=logits.shape[-1] - 1)), logprobs

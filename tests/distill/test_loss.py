import pytest
import torch

from foretell.distill.loss import loss

BEST = torch.tensor([[2, 0, 1]])
LOGPROBS = torch.tensor([[0.7, 0.2, 0.1]]).log()
AGREEING = torch.tensor([[0.2, 0.1, 0.7, 1e-9]]).log()


def test_it_is_zero_only_for_a_draft_that_agrees():
    assert loss(AGREEING, BEST, LOGPROBS).item() == pytest.approx(0, abs=1e-6)
    swapped, wrong = (loss(AGREEING[:, ids], BEST, LOGPROBS) for ids in ([1, 0, 2], [2, 1, 0]))
    assert 0.1 < swapped < wrong


def test_a_draft_with_no_hope_still_learns():
    logits = (AGREEING + torch.tensor([0, 0, 0, 100])).requires_grad_()
    loss(logits, BEST, LOGPROBS).backward()
    assert logits.grad[0, 2] < -0.01 < 0.01 < logits.grad[0, 3]


def test_tokens_that_the_draft_lacks_are_left_out():
    best, logprobs = torch.tensor([[9, 2, 0, 1]]), torch.tensor([[1, 0.7, 0.2, 0.1]]).log()
    assert loss(AGREEING, best, logprobs).item() == pytest.approx(0, abs=0.01)

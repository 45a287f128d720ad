import pytest
import torch

from foretell.distill.muon import Muon

SHAPES = [(8, 40), (40, 8), (8, 8), (3, 16), (16, 1)]


def test_it_moves_as_torchs_muon_does():
    torch.manual_seed(0)
    ours, theirs = ([torch.zeros(shape, requires_grad=True) for shape in SHAPES] for _ in range(2))
    muon = Muon(ours)
    # This setting scales a step to 0.2 of the rate.
    reference = torch.optim.Muon(theirs, 0.05, 0, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(20):
        for mine, other in zip(ours, theirs, strict=True):
            other.grad = torch.randn_like(other)
            mine.grad = other.grad.clone()
        muon.step(0.01)
        reference.step()
    for mine, other in zip(ours, theirs, strict=True):
        assert torch.cosine_similarity(mine.flatten(), other.flatten(), 0) > 0.999
        assert (mine.norm() / other.norm()).item() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("scale", [1e-8, 1, 1e6])
@pytest.mark.parametrize("rank", [1, 8])
def test_a_step_is_as_long_whatever_the_gradient(scale, rank):
    torch.manual_seed(0)
    weights = torch.zeros(8, 100, requires_grad=True)
    weights.grad = scale * torch.randn(8, rank) @ torch.randn(rank, 100)
    Muon([weights]).step(0.1)
    lengths = torch.linalg.svdvals(weights.detach()).tolist()
    assert lengths[:rank] == pytest.approx([1] * rank, abs=0.35)
    assert lengths[rank:] == pytest.approx([0] * (8 - rank), abs=0.01)


@pytest.mark.parametrize("gradient", [None, torch.zeros(2, 4)])
def test_without_a_gradient_nothing_moves(gradient):
    weights = torch.ones(2, 4, requires_grad=True)
    weights.grad = gradient
    Muon([weights]).step(0.1)
    assert weights.equal(torch.ones(2, 4))

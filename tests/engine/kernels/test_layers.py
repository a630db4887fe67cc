import pytest
import torch

from repro.engine.kernels import reference
from repro.engine.kernels.linear import linear
from tests.engine.kernels.helpers import assert_close


@pytest.mark.parametrize("kernel", ["norm", "add_norm", "gated", "rotate", "gates", "silu", "gate"])
def test_kernel_agrees_with_its_reference(fused, random, kernel):
    """On slices of one wider projection, as the model passes them."""
    x, y = random(2, 3, 3, 100)[..., :96].chunk(2, dim=-1)
    weight, angles = random(48, wide=True), 1000 * random(2, 3, 6, wide=True)
    name, *arguments = {
        "norm": ("add_norm", x[:, :, 0], None, weight, 1e-6),
        "add_norm": ("add_norm", x[:, :, 0], y[:, :, 0], weight, 1e-6),
        "gated": ("gated_norm", x, y, weight, 1e-6),
        "rotate": ("norm_rotate", x, weight, 1e-6, angles),
        "gates": ("gates", x[:, :, 0], y[:, :, 0], weight, 8 * random(48, wide=True)),
        "silu": ("gate", x, y, True),
        "gate": ("gate", x, y, False),
    }[kernel]
    got, expected = getattr(fused, name)(*arguments), getattr(reference, name)(*arguments)
    for ours, theirs in zip(got, expected, strict=True):
        assert_close(ours, theirs, random.dtype)
    if kernel == "gates":
        torch.testing.assert_close(got[0], expected[0], rtol=1e-4, atol=0)


@pytest.mark.parametrize("vocabulary", [50, 20000])
def test_pick_agrees_with_its_reference(gpu, random, vocabulary):
    logits = 6 * random(4, 5, vocabulary)
    logits[0, 0, [7, -1]] = 99  # Of equals, greedy takes the first.
    logits[1, :, : vocabulary // 2] = -torch.inf
    temperatures = torch.tensor([0, 1, 0.5, 1.5], device=random.device)
    marks = random(4, 5, wide=True).sigmoid()
    picked = gpu.pick(logits, temperatures, marks)
    assert torch.equal(picked, reference.pick(logits, temperatures, marks))
    assert picked[0, 0] == 7 and (picked[1:] != logits[1:].argmax(-1)).any()


def test_pick_never_leaves_the_vocabulary_or_takes_a_masked_token(either, random):
    logits = torch.full((2, 2, 50), -torch.inf, device=random.device)
    logits[0, :, 10:20], logits[1] = 0, torch.nan
    marks = torch.tensor([[1e-7, 1 - 1e-7]] * 2, device=random.device)
    picked = either.pick(logits, torch.ones(2, device=random.device), marks).tolist()
    assert picked[0] == [10, 19] and all(0 <= token < 50 for token in picked[1])


@pytest.mark.parametrize("rows", [1, 8, 9, 64])
def test_a_product_is_the_same_whichever_library_takes_it(rows, monkeypatch):
    available = torch.backends.mkldnn.is_available()
    monkeypatch.setattr("repro.engine.kernels.linear.PREFERS_ONEDNN", available)
    generator = torch.Generator().manual_seed(0)
    x, weight = (
        torch.randn(rows, 1, 96, generator=generator),
        torch.randn(40, 48, generator=generator),
    )
    expected = (x[..., :48].double() @ weight.double().t()).float()
    torch.testing.assert_close(linear(x[..., :48], weight), expected, atol=1e-4, rtol=1e-5)

"""What only the C kernels can get wrong: their own exponential, and their raw pointers."""

import ctypes
import sys

import pytest
import torch

from repro.engine import kernels
from repro.engine.kernels import reference
from tests.engine.kernels.helpers import make_rows


def test_the_exponential_is_exact_over_its_range_and_passes_nan_on(cpu):
    z = torch.cat([torch.linspace(-80, 80, 4001), torch.tensor([-1e4, 1e4, torch.nan])])
    z, ones = z.view(1, 1, 1, -1), torch.ones(len(z))
    expected = torch.nn.functional.silu(z.double()).float()
    got = cpu.gated_norm(ones.view_as(z), z, ones, 0)
    torch.testing.assert_close(got, expected, rtol=1e-6, atol=1e-33, equal_nan=True)


@pytest.mark.parametrize(
    ("blocks", "request_index", "length"),
    [([0, 4], 0, 17), ([-1, 0], 0, 1), ([0, 1], 1, 1), ([0, 1], -1, 1), ([0, 1], 0, 33)],
)
def test_attention_refuses_to_read_outside_its_tables(cpu, blocks, request_index, length):
    q, cache = torch.ones(1, 1, 2, 8), torch.ones(4, 16, 2, 1, 8)
    with pytest.raises(IndexError, match="attention_step"):
        cpu.attention_step(q, cache, *map(torch.tensor, ([blocks], [request_index], [length])))


def test_a_slot_beyond_the_pool_is_refused_even_if_the_guard_admits_it(cpu):
    rows = make_rows("cpu", [1, 1])
    size = int(rows.sources.max())
    tails, matrices = torch.zeros(size, 3, 8), torch.zeros(size, 1, 8, 8)
    x, g = torch.ones(2, 1, 1, 8), torch.ones(2, 1, 1)
    with pytest.raises(IndexError, match="conv_step"):
        cpu.conv_step(x[:, 0], torch.ones(8, 4), tails, rows)
    with pytest.raises(IndexError, match="gdn_step"):
        cpu.gdn_step(x, x, x, g, g, matrices, rows)
    assert not tails.any() and not matrices.any()


def test_an_install_without_a_compiler_runs_the_reference_kernels(cpu, monkeypatch, tmp_path):
    assert kernels.kernels_for.__wrapped__("cpu") is cpu
    monkeypatch.delattr(kernels, "cpu")
    for name in (cpu.__name__, cpu.fused.__name__):
        monkeypatch.delitem(sys.modules, name)
    load = ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda _: load(tmp_path / "missing.so"))
    assert kernels.kernels_for.__wrapped__("cpu") is reference

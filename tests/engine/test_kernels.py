"""Each Triton kernel against its twin: under the interpreter on a CPU, compiled on a GPU."""

import pytest
import torch

from repro.engine.defects.unbounded_accept_index import UnboundedLookup
from repro.engine.kernels import sequence, twins
from repro.engine.kernels.lookup import Guard, Lookup, Rows, StateGuardError

pytest.importorskip("triton", reason="Triton is only built for Linux")
from repro.engine.kernels import triton_attention, triton_state

WIDTH, SLOTS, KEY_HEADS, HEADS, KEY, VALUE, CHANNELS = 4, 40, 2, 4, 24, 12, 150
COUNTS = [1, 2, WIDTH, 0, WIDTH + 1, -1, 3]  # The last row's slots are null.
VALID = [True, True, True, False, False, False, False]


def make_rows(device, counts=COUNTS, lookup=None, strided=False):
    batch = len(counts)
    slots = torch.randperm(SLOTS - 8, generator=torch.Generator().manual_seed(0)) + 1
    slots = slots[: batch * WIDTH].view(batch, WIDTH)
    slots[-1] = 0
    owners = torch.full((SLOTS,), -2)
    owners[slots] = torch.arange(1, batch + 1)[:, None]
    owners[-7:] = torch.arange(1, 8)  # Targets for copies.
    step = 2 if strided else 1
    table = torch.zeros(batch + 2, WIDTH * step + 3 * strided, dtype=torch.int64, device=device)
    table = table[1:-1, : WIDTH * step : step].copy_(slots)
    counts, row_owners = (
        torch.tensor(counts, device=device),
        torch.arange(1, batch + 1, device=device),
    )
    return Rows(table, counts, row_owners, Guard(owners.to(device)), lookup or Lookup())


def call(kernel, module, rows, tokens=WIDTH):
    """The output, and the pool before and after. A layer's states are a strided part of it."""
    generator, batch = torch.Generator().manual_seed(1), len(rows.counts)

    def random(*shape):
        return torch.randn(*shape, generator=generator).to(rows.table.device)

    pool = random(SLOTS, 2500)
    before, out = pool.clone(), None
    if kernel == "conv":
        states = pool[:, 7 : 7 + 3 * CHANNELS].unflatten(1, (3, CHANNELS))
        out = module.conv_step(random(batch, tokens, CHANNELS), random(CHANNELS, 4), states, rows)
    elif kernel == "gdn":
        states = pool[:, 7 : 7 + HEADS * VALUE * KEY].unflatten(1, (HEADS, VALUE, KEY))
        q, k = random(batch, tokens, KEY_HEADS, KEY), random(batch, tokens, KEY_HEADS, KEY)
        g, beta = -random(batch, tokens, HEADS).abs(), random(batch, tokens, HEADS).sigmoid()
        out = module.gdn_step(q, k, random(batch, tokens, HEADS, VALUE), g, beta, states, rows)
    else:
        targets = torch.arange(SLOTS - 7, SLOTS - 7 + batch, device=pool.device)
        module.copy_state(pool, rows, targets, rows.owners)
    return out, before, pool


@pytest.mark.parametrize(("tokens", "strided"), [(WIDTH, False), (1, True)])
@pytest.mark.parametrize("kernel", ["conv", "gdn", "copy"])
def test_kernel_agrees_with_its_twin_and_fails_closed(device, kernel, tokens, strided):
    rows = make_rows(device, strided=strided)
    out, before, after = call(kernel, triton_state, rows, tokens)
    expected, _, expected_after = call(kernel, twins, make_rows("cpu", strided=strided), tokens)
    torch.testing.assert_close(after.cpu(), expected_after, atol=1e-5, rtol=1e-4)
    written = {SLOTS - 7, SLOTS - 6, SLOTS - 5}
    if kernel != "copy":
        torch.testing.assert_close(out.cpu(), expected, atol=1e-5, rtol=1e-4)
        assert out.flatten(1).any(1).tolist() == VALID
        written = set(rows.table[:3, :tokens].flatten().tolist())
    assert set((after != before).any(1).nonzero()[:, 0].tolist()) == written
    assert not rows.guard.flag.any()


@pytest.mark.parametrize("module", [twins, triton_state])
@pytest.mark.parametrize("kernel", ["conv", "gdn", "copy"])
@pytest.mark.parametrize("wild", [SLOTS, -3, 1 << 40, SLOTS - 1])
def test_the_guard_refuses_a_wild_source(device, module, kernel, wild):
    rows = make_rows(device, [2, 1])
    rows.table[0, 1] = wild
    _, before, after = call(kernel, module, rows)
    assert torch.equal(before, after)
    with pytest.raises(StateGuardError, match=f"slot {wild} is not granted to owner 1"):
        Guard.raise_if_tripped(rows.guard.flag)


@pytest.mark.parametrize("module", [twins, triton_state])
@pytest.mark.parametrize("kernel", ["conv", "gdn", "copy"])
def test_the_guard_refuses_a_target_of_another_owner(device, module, kernel):
    rows = make_rows(device, [1, 1])
    target = SLOTS - 7 if kernel == "copy" else rows.table[0, 2].item()
    rows.guard.owners[target] = 9
    _, before, after = call(kernel, module, rows)
    assert torch.equal(before[target], after[target])
    assert rows.guard.flag.tolist() == [1, target, 1]


@pytest.mark.parametrize("module", [twins, triton_state])
@pytest.mark.parametrize(("counts", "slot"), [([1, 0, 1], (0, -1)), ([WIDTH + 1, 1, 1], (1, 0))])
def test_the_unbounded_lookup_reaches_the_neighbouring_row(device, module, counts, slot):
    rows = make_rows(device, counts, UnboundedLookup())
    call("gdn", module, rows)
    assert rows.guard.flag[:2].tolist() == [1, rows.table[slot].item()]


@pytest.mark.parametrize("tokens", [1, 4])
def test_paged_attention_agrees_with_dense_attention(device, tokens):
    torch.manual_seed(0)
    lengths, seats = torch.tensor([tokens, 17, 0, 1100]), torch.tensor([3, 1, 0, 2])
    table = torch.randperm(280).view(4, 70)
    q, cache = torch.randn(4, tokens, 4, 32), torch.randn(280, 16, 2, 2, 32)
    expected = torch.zeros_like(q)
    for row in (0, 1, 3):
        keys, values = cache[table[seats[row]]].flatten(0, 1)[None, : lengths[row]].unbind(2)
        expected[row] = sequence.causal_attention(q[row, None], keys, values)[0]
    for module in (twins, triton_attention):
        out = module.paged_attention(*(x.to(device) for x in (q, cache, table, seats, lengths)))
        torch.testing.assert_close(out.cpu(), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("length", [1, 63, 64, 65, 200])
def test_chunked_prefill_equals_the_recurrence(device, length):
    torch.manual_seed(0)
    q, k = torch.randn(2, 1, length, KEY_HEADS, KEY, device=device)
    v = torch.randn(1, length, HEADS, VALUE, device=device)
    g, beta = torch.rand(2, 1, length, HEADS, device=device)
    g = -g * torch.tensor([0.001, 0.1, 1, 20], device=device)
    states = torch.randn(length + 1, HEADS, VALUE, KEY, device=device)
    out, last = sequence.chunked_delta_rule(q, k, v, g, beta, states[1, None].mT.contiguous())
    ones = torch.ones(length + 1, dtype=torch.int64, device=device)
    table = torch.arange(1, length + 1, device=device)[None]
    rows = Rows(table, ones[:1], ones[:1], Guard(ones), Lookup())
    torch.testing.assert_close(
        out, twins.gdn_step(q, k, v, g, beta, states, rows), atol=1e-4, rtol=1e-3
    )
    torch.testing.assert_close(last[0].mT, states[length], atol=1e-4, rtol=1e-3)

"""The kernels that look up a state slot by the accepted count."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from repro.engine.defects.unbounded_lookup import UnboundedLookup
from repro.engine.kernels import reference
from repro.engine.kernels.lookup import Guard, StateGuardError
from repro.engine.kernels.window import FlushRule, Window
from tests.engine.kernels.helpers import (
    SLOTS,
    SPARE,
    WIDTH,
    assert_close,
    changed,
    make_rows,
    views,
)

KEY_HEADS, HEADS, KEY, VALUE, CHANNELS, WINDOW = 2, 4, 24, 12, 600, 16
KERNELS = ["conv", "gdn", "kda", "mamba2", "replay", "copy"]
COUNTS = [1, 2, WIDTH, 0, WIDTH + 1, -1, 3]  # The last row's slots are null.


def gdn_inputs(random, batch, tokens):
    mixed = random(batch, tokens, 2 * KEY_HEADS * KEY + HEADS * VALUE)
    q, k, v = mixed.split([KEY_HEADS * KEY] * 2 + [HEADS * VALUE], dim=-1)
    g, beta = random(2, batch, tokens, HEADS, wide=True)
    q, k, v = q.unflatten(2, (-1, KEY)), k.unflatten(2, (-1, KEY)), v.unflatten(2, (-1, VALUE))
    return q, k, v, -0.3 * g.abs(), beta.sigmoid()


def windowed(pool, size=WINDOW):
    shapes = [(HEADS, size, KEY), (HEADS, size, VALUE), (HEADS, size), (HEADS,)]
    matrices, *parts = views(pool, (HEADS, VALUE, KEY), *shapes)
    return matrices, Window(*parts, FlushRule())


def prepare(kernel, random, batch, tokens=WIDTH):
    """A pool, and a function that runs the kernel on a copy: (module, rows) -> output, copy."""
    before = random(SLOTS, 4096, wide=True)
    q, k, v, g, beta = gdn_inputs(random, batch, tokens)
    x, weight = random(batch, tokens, CHANNELS + 8)[..., :CHANNELS], random(CHANNELS, 4, wide=True)
    by_channel, skip = -random(*g.shape, KEY, wide=True).abs(), random(HEADS, wide=True)
    if kernel == "replay":
        window = windowed(before)[1]
        window.keys.copy_(KEY**-0.5 * window.keys[:, :KEY_HEADS].repeat_interleave(2, dim=1))
        window.decays.copy_(-0.2 * window.decays.abs().cumsum(-1))
        window.pending.copy_(torch.arange(SLOTS)[:, None] * 5 % (WINDOW + 1))

    def call(module, rows):
        pool = before.clone()
        (tails,), (states, window) = views(pool, (3, CHANNELS)), windowed(pool)
        targets = torch.arange(SPARE, SPARE + batch, device=pool.device)
        out = {
            "conv": lambda: module.conv_step(x, weight, tails, rows),
            "gdn": lambda: module.gdn_step(q, k, v, g, beta, states, rows),
            "kda": lambda: module.kda_step(q, k, v, by_channel, beta, states, rows),
            "mamba2": lambda: module.mamba2_step(q, k, v, g, beta, skip, states, rows),
            "replay": lambda: module.gdn_replay_step(q, k, v, g, beta, states, window, rows),
            "copy": lambda: module.copy_state(pool, rows, targets, rows.owners),
        }[kernel]()
        return out, pool

    return before, call


@pytest.mark.long
@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("tokens", [1, WIDTH])
@pytest.mark.parametrize("kernel", KERNELS)
def test_kernel_agrees_with_its_reference_and_fails_closed(fused, random, kernel, tokens, strided):
    rows = make_rows(random.device, COUNTS, strided=strided)
    before, call = prepare(kernel, random, len(COUNTS), tokens)
    (out, after), (expected, expected_after) = call(fused, rows), call(reference, rows)
    assert_close(after, expected_after, random.dtype)
    valid = 4 if kernel == "mamba2" else 3
    if kernel == "copy":
        assert changed(before, after) == set(range(SPARE, SPARE + valid))
        assert torch.equal(after[SPARE + 1], before[rows.table[1, 1]])
    else:
        assert_close(out, expected, random.dtype)
        assert out.flatten(1).any(1).tolist() == [row < valid for row in range(len(COUNTS))]
        written = set(rows.table[:valid, :tokens].flatten().tolist())
        # Under a window a slot takes only a count, which may be the one that it held.
        assert changed(before, after) == written or kernel == "replay"
        assert changed(before, after) <= written
    assert not rows.guard.flag.any()


def test_a_long_launch_of_single_tokens_agrees_too(gpu, random, monkeypatch):
    monkeypatch.setattr(gpu.state, "SHORT_LAUNCH", 0)
    rows, (_, call) = make_rows(random.device, [1, 2]), prepare("gdn", random, 2, tokens=1)
    for got, expected in zip(call(gpu, rows), call(reference, rows), strict=True):
        assert_close(got, expected, random.dtype)


@pytest.mark.parametrize("rule", ["gdn", "kda", "mamba2"])
def test_the_reference_kernels_follow_the_published_recurrences(rule):
    """In float64 and with the state as [dk, dv], one head at a time."""
    torch.manual_seed(0)
    q, k, v, g, beta = gdn_inputs(lambda *shape, wide=False: torch.randn(*shape), 2, WIDTH)
    g = -torch.rand(*g.shape, KEY) if rule == "kda" else g
    rows, states = make_rows("cpu", [2, 1]), torch.randn(SLOTS, HEADS, VALUE, KEY)
    start, skip = states[rows.table[0, 1]].mT.double(), torch.randn(HEADS)
    extra = [skip] if rule == "mamba2" else []
    out = getattr(reference, f"{rule}_step")(q, k, v, g, beta, *extra, states, rows)
    for head, state in enumerate(start):
        for t in range(WIDTH):
            query, key = (x[0, t, head // 2].double() for x in (q, k))
            value, strength = v[0, t, head].double(), beta[0, t, head]
            state = g[0, t, head].exp().reshape(-1, 1) * state
            if rule == "mamba2":
                state = state + strength * key.outer(value)
                read = state.T @ query + skip[head] * value
            else:
                query, key = query / query.norm() / KEY**0.5, key / key.norm()
                state = state + key.outer(strength * (value - state.T @ key))
                read = state.T @ query
            assert_close(out[0, t, head, None], read[None].float())
            assert_close(states[rows.table[0, t], head, None], state.T[None].float())


@pytest.mark.long
@pytest.mark.parametrize(("tokens", "size"), [(1, 16), (WIDTH, 16), (3, 5)])
def test_a_window_gives_the_plain_step_and_seldom_writes_the_matrix(either, random, tokens, size):
    """Over several flushes, with drafts rejected at every depth."""
    rows = make_rows(random.device, [1, 1])
    pool = random(SLOTS, 4096, wide=True)
    states, window = windowed(pool, size)
    window.pending.zero_()
    plain, pending, flushes = states.clone(), 0, 0
    for step in range(36 if tokens == 1 else 14):
        inputs, before = gdn_inputs(random, 2, tokens), states.clone()
        out = either.gdn_replay_step(*inputs, states, window, rows)
        assert_close(out, reference.gdn_step(*inputs, plain, rows), random.dtype)
        due = pending + tokens > size
        assert changed(before.flatten(1), states.flatten(1)) == (
            {rows.table[0, 0].item()} if due else set()
        )
        count = tokens - step % tokens
        pending, flushes = count + pending * (not due), flushes + due
        rows = replace(rows, counts=torch.full_like(rows.counts, count))
    assert flushes >= 2


@pytest.mark.long
@pytest.mark.parametrize(("kernel", "tokens"), [*product(KERNELS, [WIDTH]), ("replay", 1)])
def test_the_guard_refuses_a_wild_source(either, random, kernel, tokens):
    before, call = prepare(kernel, random, 2, tokens)
    for wild in (SLOTS, -3, 1 << 40, SLOTS - 1):
        rows = make_rows(random.device, [2, 1])
        rows.table[0, 1] = wild
        assert torch.equal(before, call(either, rows)[1])
        with pytest.raises(StateGuardError, match=f"slot {wild} is not granted to owner 1"):
            Guard.raise_if_tripped(rows.guard.flag)


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_guard_refuses_a_target_of_another_owner(either, random, kernel):
    rows = make_rows(random.device, [1, 1])
    target = SPARE if kernel == "copy" else rows.table[0, 2].item()
    rows.guard.owners[target] = 9
    before, call = prepare(kernel, random, 2)
    assert target not in changed(before, call(either, rows)[1])
    assert rows.guard.flag.tolist() == [1, target, 1]


@pytest.mark.parametrize(("counts", "slot"), [([1, 0, 1], (0, -1)), ([WIDTH + 1, 1, 1], (1, 0))])
def test_the_unbounded_lookup_reaches_the_neighbouring_row(either, random, counts, slot):
    rows = make_rows(random.device, counts, UnboundedLookup())
    prepare("gdn", random, 3)[1](either, rows)
    assert rows.guard.flag[:2].tolist() == [1, rows.table[slot].item()]

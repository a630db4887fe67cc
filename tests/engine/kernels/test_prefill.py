import pytest
import torch

from repro.engine.config import CACHED
from repro.engine.kernels import mixers, reference
from repro.engine.kernels.lookup import Guard, Lookup, Rows
from repro.engine.kernels.packed import Packed, Piece
from tests.engine.kernels.helpers import assert_close, changed, views

KEY_HEADS, HEADS, KEY, VALUE, CHANNELS = 1, 2, 24, 40, 70
# Length, request index and snapshot. A request's slot and owner equal its index, and 0 is null.
CUTS = [(2, 1, 6), (1, 1, 7), (150, 1, 0), (5, 0, 8), (64, 2, 9), (70, 2, 0), (1, 3, 0)]
TOKENS = sum(length for length, _, _ in CUTS)


def pack(device, cuts=CUTS):
    pieces, start, positions = [], 0, {1: 0, 0: 0, 2: 48, 3: 200}
    for length, request_index, snapshot in cuts:
        pieces.append(
            Piece(
                start,
                length,
                positions[request_index],
                request_index,
                request_index,
                request_index,
                snapshot,
            )
        )
        start, positions[request_index] = start + length, positions[request_index] + length
    return Packed(pieces, Guard(torch.tensor([*range(6), *[CACHED] * 4], device=device)))


def gdn_inputs(random, tokens):
    q, k = random(1, tokens, 2, KEY_HEADS, KEY).unbind(2)
    g, beta = random(2, 1, tokens, HEADS, wide=True)
    g = -g.abs() * torch.tensor([0.01, 5], device=g.device)
    return q, k, random(1, tokens, HEADS, VALUE), g, beta.sigmoid()


def prepare(kernel, random):
    before = random(10, 2048, wide=True)
    inputs, weight = gdn_inputs(random, TOKENS), random(CHANNELS, 4, wide=True)
    x = random(1, TOKENS, CHANNELS + 8)[..., :CHANNELS]

    def call(module, packed):
        pool = before.clone()
        if kernel == "conv":
            return module.conv_prefill(x, weight, *views(pool, (3, CHANNELS)), packed)[0], pool
        return module.gdn_prefill(*inputs, *views(pool, (HEADS, VALUE, KEY)), packed)[0], pool

    return before, call


@pytest.mark.parametrize("kernel", ["conv", "gdn"])
def test_kernel_agrees_with_its_reference_and_fails_closed(gpu, random, kernel):
    before, call = prepare(kernel, random)
    (out, after), (expected, expected_after) = (
        call(m, pack(random.device)) for m in (gpu, reference)
    )
    assert_close(out[None], expected[None], random.dtype)
    assert_close(after, expected_after, random.dtype)
    assert changed(before, after) == {1, 2, 3, 6, 7, 9}
    assert (~out.flatten(1).any(1)).nonzero()[:, 0].tolist() == list(range(153, 158))


@pytest.mark.parametrize(("taken", "spared"), [(2, {2, 9}), (7, {7})])
@pytest.mark.parametrize("kernel", ["conv", "gdn"])
def test_the_guard_refuses_another_owners_slot(either, random, kernel, taken, spared):
    before, call = prepare(kernel, random)
    packed = pack(random.device)
    packed.guard.owners[taken] = 99
    assert changed(before, call(either, packed)[1]) == {1, 2, 3, 6, 7, 9} - spared
    assert packed.guard.flag[:2].tolist() == [1, taken]


@pytest.mark.parametrize("length", [1, 63, 64, 65, 200])
@pytest.mark.parametrize("repeats", [False, True])
def test_chunked_prefill_equals_the_recurrence(either, random, length, repeats):
    """Also when one key repeats with full strength, which is the system's worst case."""
    q, k, v, g, beta = gdn_inputs(random, length)
    if repeats:
        k, beta = k[:, :1].repeat(1, length, 1, 1), torch.ones_like(beta)
    states = random(length + 1, HEADS, VALUE, KEY, wide=True)
    chunked = states[:2].clone()
    out = either.gdn_prefill(q, k, v, g, beta, chunked, pack(random.device, [(length, 1, 0)]))
    ones = torch.ones(length + 1, dtype=torch.int64, device=random.device)
    table = torch.arange(1, length + 1, device=random.device)[None]
    rows = Rows(table, ones[:1], ones[:1], Guard(ones), Lookup())
    expected = reference.gdn_step(q, k, v, g, beta, states, rows)
    assert_close(out, expected, random.dtype)
    assert_close(chunked[1:], states[-1:], random.dtype)


def dense_attention(q, cache, blocks, length):
    keys, values = cache[blocks].flatten(0, 1)[None, :length].float().unbind(2)
    return mixers.causal_attention(q.float(), keys, values).to(q.dtype)


@pytest.mark.parametrize(("tokens", "size"), [(1, 32), (4, 64)])
def test_decode_attention_agrees_with_dense_attention(either, random, tokens, size):
    lengths, request_indices = [tokens, 17, 0, 130, 2100], [3, 1, 0, 4, 2]
    table = torch.randperm(700, generator=torch.Generator().manual_seed(0)).view(5, 140)
    q, cache = random(5, tokens, 4, size), random(700, 16, 2, 2, size)
    expected = torch.zeros_like(q)
    for row in (0, 1, 3, 4):
        expected[row] = dense_attention(
            q[row, None], cache, table[request_indices[row]], lengths[row]
        )
    arguments = (torch.as_tensor(x, device=q.device) for x in (table, request_indices, lengths))
    assert_close(either.attention_step(q, cache, *arguments), expected, random.dtype)


def test_prefill_attention_agrees_with_dense_attention(either, random):
    packed = pack(random.device)
    table = torch.randperm(56, generator=torch.Generator().manual_seed(0)).view(4, 14)
    q, cache = random(1, TOKENS, 4, 32), random(56, 16, 2, 2, 32)
    expected = [
        dense_attention(part, cache, table[piece.request_index], piece.position + piece.length)[0]
        for piece, part in zip(packed.pieces, q.split([cut[0] for cut in CUTS], 1), strict=True)
    ]
    out = either.attention_prefill(q, cache, table.to(q.device), packed)
    assert_close(out[0], torch.cat(expected), random.dtype)

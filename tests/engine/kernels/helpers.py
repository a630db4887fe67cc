import torch

from repro.engine.kernels.lookup import Guard, Lookup, Rows

WIDTH, SLOTS = 4, 48
SPARE = SLOTS - 8  # Slot SPARE + i belongs to row i, and is in no row.


def make_rows(device, counts, lookup=None, strided=False):
    """Rows of shuffled slots. The last row's are null."""
    batch = len(counts)
    slots = torch.randperm(SPARE - 1, generator=torch.Generator().manual_seed(0)) + 1
    slots = slots[: batch * WIDTH].view(batch, WIDTH)
    slots[-1] = 0
    owners = torch.full((SLOTS,), -2)
    owners[slots] = torch.arange(1, batch + 1)[:, None]
    owners[SPARE:] = torch.arange(1, 9)
    step = 2 if strided else 1
    table = torch.zeros(batch + 2, WIDTH * step + 3 * strided, dtype=torch.int64, device=device)
    table = table[1:-1, : WIDTH * step : step].copy_(slots)
    counts = torch.tensor(counts, device=device)
    row_owners = torch.arange(1, batch + 1, device=device)
    return Rows(table, counts, row_owners, Guard(owners.to(device)), lookup or Lookup())


def views(pool, *shapes):
    """States of these shapes as strided parts of one pool, as a layer's are."""
    at, found = 16, []
    for shape in shapes:
        size = torch.Size(shape).numel()
        found.append(pool[:, at : at + size].unflatten(1, shape))
        at += size + -size % 16
    return found


def assert_close(got, expected, dtype=torch.float32):
    """In the 2-norm of each row, so that one wrong row cannot hide among right ones."""
    assert got.shape == expected.shape and got.dtype == expected.dtype
    got, expected = (x.double().cpu().flatten(1) for x in (got, expected))
    limit = 5e-5 if dtype == torch.float32 else 1e-2
    assert ((got - expected).norm(dim=1) <= limit * expected.norm(dim=1)).all()


def changed(before, after):
    return set((after != before).any(1).nonzero()[:, 0].tolist())

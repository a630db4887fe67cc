"""The mixers over a long run of tokens, in plain PyTorch: for prefill, and for training."""

import torch
from torch import Tensor
from torch.nn import functional as F

CHUNK = 64


def causal_conv(inputs: Tensor, weight: Tensor, tail: Tensor) -> tuple[Tensor, Tensor]:
    """inputs [B, T, C], weight [C, K], tail [B, K-1, C] -> output and the new tail."""
    length = inputs.shape[1]
    padded = torch.cat([tail, inputs], dim=1)
    taps = weight.t().contiguous()
    total = padded[:, :length] * taps[0]
    for tap in range(1, len(taps)):
        total = torch.addcmul(total, padded[:, tap : tap + length], taps[tap])
    return F.silu(total), padded[:, length:]


def unit_heads(q: Tensor, k: Tensor, value_heads: int) -> tuple[Tensor, Tensor]:
    """Normalise and scale q and k [B, T, Hk, dk], and give each value head its pair."""
    q, k = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    share = value_heads // q.shape[2]
    return (q * q.shape[-1] ** -0.5).repeat_interleave(share, 2), k.repeat_interleave(share, 2)


def chunked_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The gated delta rule from `state` [B, Hv, dk, dv] -> output [B, T, Hv, dv] and last state.

    Within a chunk the corrections solve one triangular system, and are linear in the state that
    the chunk starts from. So each chunk is an affine map of the state, and only applying those
    maps is sequential.
    """
    batch, length, heads, value_size = v.shape
    size, key_size = min(CHUNK, length), k.shape[-1]

    def chunks(x: Tensor) -> Tensor:
        """[B, T, H, d] -> [chunks, B*H, size, d]. Zero padding leaves the state as it is."""
        x = F.pad(x, (0, 0, 0, 0, 0, -length % size)).reshape(batch, -1, size, heads, x.shape[-1])
        return x.permute(1, 0, 3, 2, 4).flatten(1, 2)

    q, k, v, g, beta = map(chunks, (*unit_heads(q, k, heads), v, g[..., None], beta[..., None]))
    total = g.cumsum(-2)
    # The floor keeps products out of the denormal range, where a CPU is many times slower.
    between = (total - total.mT).clamp(-30, 0).exp().tril()
    since_start = total.clamp(min=-30).exp()
    solved = torch.linalg.solve_triangular(
        (beta * k) @ k.mT * between,
        beta * torch.cat([v, k * since_start], dim=-1),
        upper=False,
        unitriangular=True,
    )
    fresh, carried = solved[..., :value_size], solved[..., value_size:]
    to_end = (k * between[..., -1, :, None]).mT
    keep = since_start[..., -1:, :] * torch.eye(key_size, device=v.device) - to_end @ carried
    states = [state.flatten(0, 1)]
    for matrix, offset in zip(keep.unbind(), (to_end @ fresh).unbind(), strict=True):
        states.append(torch.baddbmm(offset, matrix, states[-1]))
    starts = torch.stack(states[:-1])
    out = (q * since_start) @ starts + (q @ k.mT * between) @ (fresh - carried @ starts)
    out = out.reshape(-1, batch, heads, size, value_size).permute(1, 0, 3, 2, 4)
    return out.flatten(1, 2)[:, :length], states[-1].view_as(state)


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """q [B, T, H, d] holds the last T positions of k and v [B, S, G, d]."""
    new, past = q.shape[1], k.shape[1] - q.shape[1]
    share = q.shape[2] // k.shape[2]
    q = q.transpose(1, 2)
    k, v = (x.transpose(1, 2).repeat_interleave(share, 1) for x in (k, v))
    if not past:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
    if q.is_cuda:
        mask = torch.ones(new, past + new, dtype=torch.bool, device=q.device).tril(past)
        return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)
    # On a CPU a mask doubles the cost. The past needs none, so attend to it apart and weigh the
    # two parts by their softmax denominators, which only this operator returns.
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    far, far_mass = flash(q, k[:, :, :past], v[:, :, :past])
    near, near_mass = flash(q, k[:, :, past:], v[:, :, past:], is_causal=True)
    return torch.lerp(far, near, torch.sigmoid(near_mass - far_mass)[..., None]).transpose(1, 2)

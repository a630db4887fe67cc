"""Sampling and draft verification, on the device.

Each position draws from the target distribution with the random number that its request's counter
gives it, and a draft is accepted when it equals that draw. So drafts change how many tokens a step
yields and never which: a seeded reply is the same with them and without.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from repro.engine.config import EngineConfig
from repro.engine.device import upload
from repro.engine.sequence import Sampling
from repro.engine.step import Admission

COLDEST = 1e-5  # Below this, sampling is greedy.


@dataclass(frozen=True)
class Features:
    """The dear parts that some row of a batch needs. With the batch size, a step's whole shape."""

    penalties: bool
    truncation: bool
    logprobs: bool

    @classmethod
    def of(cls, rows: list[Sampling]) -> "Features":
        return cls(
            any(row.penalises for row in rows),
            any(row.truncates for row in rows),
            any(row.logprobs is not None for row in rows),
        )


def uniform(seeds: Tensor, counters: Tensor) -> Tensor:
    """SplitMix64's output for each counter, as a float strictly between 0 and 1."""
    x = seeds + (counters + 1) * -0x61C8864680B583EB
    for shift, factor in ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15)):
        x = (x ^ (x >> shift) & (1 << 64 - shift) - 1) * factor
    return ((x >> 42 & (1 << 22) - 1) + 0.5) / (1 << 22)


class Sampler:
    def __init__(self, config: EngineConfig, vocabulary: int, eos: int) -> None:
        self.eos, self.device = eos, torch.device(config.device)
        seats = config.max_num_seqs + 1
        with self.device:
            self.reals = torch.ones(seats, 5)
            self.wholes = torch.zeros(seats, 5, dtype=torch.int64)
            self.draws = torch.zeros(seats, dtype=torch.int64)  # The request's random counter.
            self.uses = torch.zeros(seats, vocabulary)  # Of each token, in the reply.
            self.in_prompt = torch.zeros(seats, vocabulary, dtype=torch.bool)
            self.offsets = torch.arange(config.width)
            self.ranks = torch.arange(vocabulary)

    def admit(self, request: Admission) -> None:
        seat, s = request.seat, request.sampling
        penalties = [s.presence_penalty, s.frequency_penalty, s.repetition_penalty]
        self.reals[seat] = upload([s.temperature, s.top_p, *penalties], self.device, torch.float32)
        top_k = min(s.top_k or len(self.ranks), len(self.ranks))
        wholes = [s.seed, top_k, s.min_tokens, s.max_tokens, s.ignore_eos]
        self.wholes[seat] = upload(wholes, self.device)
        # A preempted request comes back with part of its reply already drawn.
        reply = upload(request.tokens[request.prompt_length :], self.device)
        self.draws[seat].fill_(len(reply))
        self.uses[seat].zero_().index_add_(0, reply, torch.ones_like(reply, dtype=torch.float32))
        if s.penalises:
            prompt = upload(request.tokens[: request.prompt_length], self.device)
            self.in_prompt[seat].zero_().index_fill_(0, prompt, True)

    def draw(
        self, logits: Tensor, seats: Tensor, drafts: Tensor, features: Features
    ) -> tuple[Tensor, Tensor, Tensor]:
        """logits [B, W, V], drafts [B, W-1] -> tokens [B, W], how many hold, and if it ends."""
        temperature, top_p, *penalties = self.reals[seats].t()[..., None, None]
        seeds, top_k, min_tokens, max_tokens, ignore_eos = self.wholes[seats].t()[..., None]
        counters = self.draws[seats][:, None] + self.offsets
        logits = (
            self._penalise(logits, seats, drafts, *penalties)
            if features.penalties
            else logits.clone()
        )
        logits[..., self.eos].masked_fill_(counters < min_tokens, -torch.inf)
        probabilities = F.softmax(logits / temperature.clamp(min=COLDEST), dim=-1)
        if features.truncation:
            probabilities = self._truncate(probabilities, top_k[..., None], top_p)
        below = probabilities.cumsum(-1)
        mark = uniform(seeds, counters)[..., None] * below[..., -1:]
        drawn = torch.searchsorted(below, mark, right=True)[..., 0].clamp(max=len(self.ranks) - 1)
        tokens = torch.where(temperature[..., 0] < COLDEST, logits.argmax(-1), drawn)

        last = (tokens == self.eos) & (ignore_eos == 0) | (counters + 1 >= max_tokens)
        goes_on = (tokens[:, :-1] == drafts) & ~last[:, :-1]
        counts = (1 + goes_on.cumprod(1).sum(1)) * (seats > 0)
        kept = self.offsets < counts[:, None]
        self.draws.index_add_(0, seats, counts)
        cells = seats[:, None] * len(self.ranks) + tokens
        self.uses.view(-1).index_add_(0, cells.flatten(), kept.flatten().float())
        return tokens, counts, (last & kept).any(1)

    def _penalise(
        self,
        logits: Tensor,
        seats: Tensor,
        drafts: Tensor,
        presence: Tensor,
        frequency: Tensor,
        repetition: Tensor,
    ) -> Tensor:
        # A position only counts if the drafts before it held, so they count as already said.
        drafted = F.pad((drafts[..., None] == self.ranks).cumsum(1), (0, 0, 1, 0))
        uses = self.uses[seats][:, None] + drafted
        seen = (uses > 0) | self.in_prompt[seats][:, None]
        damped = torch.where(logits > 0, logits / repetition, logits * repetition)
        return torch.where(seen, damped, logits) - frequency * uses - presence * (uses > 0)

    def _truncate(self, probabilities: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
        ordered, order = probabilities.sort(-1, descending=True)
        ordered = ordered * (self.ranks < top_k)
        through = ordered.cumsum(-1)
        # Rounding must not cut the tail of a row that asked for no top-p.
        kept = (through - ordered < top_p * through[..., -1:]) | (top_p >= 1) | (self.ranks == 0)
        return torch.zeros_like(probabilities).scatter_(-1, order, ordered * kept)

"""Sampling and draft verification, on the device.

Each position draws from the target distribution with the random number that its request's counter
gives it, and a draft is accepted when it equals that draw. So drafts change how many tokens a step
yields and never which: a seeded reply is the same with them and without.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from repro.engine.config import EngineConfig
from repro.engine.kernels import kernels_for
from repro.engine.kernels.twins.sampling import COLDEST
from repro.engine.step import Admission
from repro.engine.upload import upload


class Extras(NamedTuple):
    """The dear parts of a draw, which it has only if some row of the batch needs them."""

    penalties: bool = False
    truncation: bool = False


def uniform(seeds: Tensor, counters: Tensor) -> Tensor:
    """SplitMix64's output for each counter, as a float strictly between 0 and 1."""
    x = seeds + (counters + 1) * -0x61C8864680B583EB
    for shift, factor in ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15)):
        x = (x ^ (x >> shift) & (1 << 64 - shift) - 1) * factor
    return ((x >> 42 & (1 << 22) - 1) + 0.5) / (1 << 22)


class Sampler:
    def __init__(self, config: EngineConfig, vocabulary: int) -> None:
        self.device, self.kernels = torch.device(config.device), kernels_for(config.device)
        seats = config.max_num_seqs + 1
        with self.device:
            self.reals = torch.tensor([0.0, 1, 0, 0, 1]).repeat(seats, 1)
            self.wholes = torch.zeros(seats, 5, dtype=torch.int64)
            self.draws = torch.zeros(seats, dtype=torch.int64)  # The request's random counter.
            self.uses = torch.zeros(seats, vocabulary)  # Of each token, in the reply.
            self.in_prompt = torch.zeros(seats, vocabulary, dtype=torch.bool)
            self.offsets = torch.arange(config.width)
            self.ranks = torch.arange(vocabulary)
            self.ends = torch.isin(self.ranks, torch.tensor(config.end_tokens))

    def admit(self, requests: list[Admission], seats: Tensor) -> None:
        reals, wholes, vocabulary = [], [], len(self.ranks)
        for request in requests:
            s, before = request.sampling, request.prompt_length - 2
            penalties = [s.presence_penalty, s.frequency_penalty, s.repetition_penalty]
            reals.append([s.temperature, s.top_p, *penalties])
            # The limits are the positions from which the reply's nth token is drawn.
            limits = [before + s.min_tokens, before + s.max_tokens, not s.ignore_eos]
            wholes.append([s.seed, min(s.top_k or vocabulary, vocabulary), *limits, request.draws])
        self.reals[seats] = upload(reals, self.device, np.float32)
        table = upload(wholes, self.device)
        self.wholes[seats], self.draws[seats] = table[:, :-1], table[:, -1]
        self.uses.index_fill_(0, seats, 0)
        for request in requests:
            # A preempted request comes back with part of its reply already drawn.
            if reply := request.tokens[request.prompt_length :]:
                ones = self.uses.new_ones(len(reply))
                self.uses[request.seat].index_add_(0, upload(reply, self.device), ones)
            if request.sampling.penalises:
                prompt = upload(request.tokens[: request.prompt_length], self.device)
                self.in_prompt[request.seat].zero_().index_fill_(0, prompt, True)

    def draw(
        self, logits: Tensor, seats: Tensor, positions: Tensor, drafts: Tensor, extras: Extras
    ) -> tuple[Tensor, Tensor, Tensor]:
        """logits [B, W, V], drafts [B, W-1] -> tokens [B, W], how many hold, and if it goes on."""
        temperature, top_p, *penalties = self.reals[seats].t()[..., None, None]
        seeds, top_k, shortest, longest, heeds_ends = self.wholes[seats].t()[..., None]
        if extras.penalties:
            logits = self._penalise(logits.float(), seats, drafts, *penalties)
            logits.masked_fill_(self.ends & (positions <= shortest)[..., None], -torch.inf)
        if extras.truncation:
            logits = self._truncate(logits.float(), temperature, top_k[..., None], top_p)
        marks = uniform(seeds, self.draws[seats][:, None] + self.offsets)
        tokens = self.pick(logits, temperature[:, 0, 0], marks)

        last = self.ends[tokens] & (heeds_ends > 0) | (positions >= longest)
        goes_on = (tokens[:, :-1] == drafts) & ~last[:, :-1]
        counts = (1 + goes_on.cumprod(1).sum(1)) * (seats > 0)
        kept = self._advance(seats, tokens, counts, 1)
        return tokens, counts, ~(last & kept).any(1)

    def pick(self, logits: Tensor, temperatures: Tensor, marks: Tensor) -> Tensor:
        return self.kernels.pick(logits, temperatures, marks)

    def undo(self, seats: Tensor, tokens: Tensor, counts: Tensor) -> None:
        """Take a draw back, so that the next one gives the same tokens."""
        self._advance(seats, tokens, counts, -1)

    def _advance(self, seats: Tensor, tokens: Tensor, counts: Tensor, sign: int) -> Tensor:
        kept = self.offsets < counts[:, None]
        self.draws.index_add_(0, seats, counts, alpha=sign)
        cells = torch.add(tokens, seats[:, None], alpha=len(self.ranks))
        self.uses.view(-1).index_add_(0, cells.flatten(), kept.flatten().float(), alpha=sign)
        return kept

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
        drafted = F.pad(
            (drafts[..., None] == self.ranks).cumsum(1, dtype=logits.dtype), (0, 0, 1, 0)
        )
        uses = self.uses[seats][:, None] + drafted
        seen = (uses > 0) | self.in_prompt[seats][:, None]
        damped = torch.where(logits > 0, logits / repetition, logits * repetition)
        return torch.where(seen, damped, logits) - frequency * uses - presence * (uses > 0)

    def _truncate(
        self, logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor
    ) -> Tensor:
        ordered, order = logits.sort(dim=-1, descending=True, stable=True)
        shares = F.softmax(ordered / temperature.clamp(min=COLDEST), dim=-1) * (self.ranks < top_k)
        through = shares.cumsum(-1)
        # Rounding must not cut the tail of a row that asked for no top-p.
        kept = (through - shares < top_p * through[..., -1:]) | (top_p >= 1)
        kept = kept & (self.ranks < top_k) | (self.ranks == 0)
        return logits.scatter(-1, order, ordered.masked_fill(~kept, -torch.inf))

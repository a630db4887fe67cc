"""The device's side of a step. Every method runs in the stream and never waits for the host.

`verify` and `finish` have shapes fixed by the batch size and the features, and take their inputs
from static tensors, which is what capturing them in CUDA graphs needs.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from repro.engine.cache import CACHED
from repro.engine.config import BLOCK_SIZE, MAX_TOP_LOGPROBS, NULL, EngineConfig
from repro.engine.device import DeviceState, upload
from repro.engine.kernels.lookup import Lookup, Rows
from repro.engine.memory import DecodeMemory, PrefillMemory
from repro.engine.model import Model
from repro.engine.sampler import Features, Sampler
from repro.engine.step import Admission, Chunk, Step

NO_DRAFT = -1  # Equals no token, so it is never accepted.


class StepTensors:
    """A step's inputs and results. The device has one set, the host two."""

    def __init__(self, config: EngineConfig, device: str, pinned: bool = False) -> None:
        def rows(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            size = (config.max_num_seqs, *shape)
            return torch.zeros(size, dtype=dtype, device=device, pin_memory=pinned)

        self.seats = rows()
        self.targets = rows()  # Where a row's state goes if it crosses a block boundary.
        self.tokens = rows(config.width)
        self.counts = rows()
        self.top_tokens = rows(config.width, MAX_TOP_LOGPROBS)
        # The drawn token's, then those of the top tokens.
        self.logprobs = rows(config.width, 1 + MAX_TOP_LOGPROBS, dtype=torch.float32)


class Executor:
    step_lookup = Lookup()  # Finds the state that a step starts from.
    copy_lookup = Lookup()  # Finds the state that a snapshot copies.

    def __init__(self, config: EngineConfig, model: Model) -> None:
        self.config, self.model = config, model
        self.state = DeviceState(config, model.config)
        self.sampler = Sampler(config, model.config.vocab_size, model.config.eos_token_id)
        self.io = StepTensors(config, config.device)
        with self.state.device:
            # A null row on either side keeps even a lookup that overruns inside this tensor.
            self._table = torch.zeros(config.max_num_seqs + 2, config.width, dtype=torch.int64)[
                1:-1
            ]
            self._offsets = torch.arange(config.width)
        self._verified: tuple[DecodeMemory, Tensor] | None = None

    def prefill(self, step: Step) -> None:
        state = self.state
        if step.grants:
            slots, owners = upload(list(step.grants.items()), state.device).t()
            state.guard.owners[slots] = owners
        if step.new_blocks:
            seats, columns, blocks = upload(step.new_blocks, state.device).t()
            state.block_table[seats, columns] = blocks
        for work in step.prefill:
            if isinstance(work, Admission):
                self._admit(work)
            else:
                self._compute(work)

    def verify(self, size: int, features: Features) -> None:
        """Feed each row its last token and its drafts, and draw."""
        state, io = self.state, self.io
        # The host schedules a request once more before it hears that it ended. Such a row
        # becomes padding here: the null seat has count 0, null slots and null blocks.
        counts = state.accepted[io.seats[:size]]
        seats = io.seats[:size] * (counts > 0)
        table = torch.index_select(state.slots, 0, seats, out=self._table[:size])
        rows = Rows(table, counts, state.owner[seats], state.guard, self.step_lookup)
        memory = DecodeMemory(state, seats, state.position[seats][:, None] + self._offsets, rows)
        fed = state.tokens[seats]
        hidden = self.model(fed.clamp(min=0), self.model.rotation(memory.positions), memory)
        logits = self.model.logits(hidden)
        tokens, accepted, ended = self.sampler.draw(logits, seats, fed[:, 1:], features)
        state.position.index_add_(0, seats, accepted)
        state.accepted[seats] = accepted * ~ended
        state.tokens[:, 0][seats] = tokens.gather(1, (accepted - 1).clamp(min=0)[:, None])[:, 0]
        io.tokens[:size], io.counts[:size] = tokens, accepted
        if features.logprobs:
            logprobs = F.log_softmax(logits, dim=-1)
            top, io.top_tokens[:size] = logprobs.topk(MAX_TOP_LOGPROBS)
            io.logprobs[:size] = torch.cat([logprobs.gather(2, tokens[..., None]), top], dim=2)
        self._verified = memory, hidden

    def finish(self, size: int) -> None:
        """Post-processing: the snapshots and the next drafts, both by the accepted counts."""
        assert self._verified is not None
        memory, hidden = self._verified
        if self.config.prefix_caching:
            to_boundary = BLOCK_SIZE - memory.positions[:, 0] % BLOCK_SIZE
            counts = to_boundary * (to_boundary <= self.io.counts[:size])
            rows = replace(memory.rows, counts=counts, lookup=self.copy_lookup)
            self.state.kernels.copy_state(
                self.state.states, rows, self.io.targets[:size], rows.owners
            )
        if self.config.speculative_tokens:
            self._draft(memory, hidden, self.io.tokens[:size], self.io.counts[:size])

    def _draft(self, memory: DecodeMemory, hidden: Tensor, tokens: Tensor, counts: Tensor) -> None:
        model = self.model
        # The head's KV past the accepted tokens is provisional; the next step overwrites it.
        hidden = model.draft(tokens, hidden, model.rotation(memory.positions), memory)
        last = (counts - 1).clamp(min=0)[:, None]
        hidden = hidden.gather(1, last[..., None].expand(-1, -1, hidden.shape[2]))
        positions = memory.positions.gather(1, last)
        drafts = [model.logits(hidden).argmax(-1)]
        while len(drafts) < self.config.speculative_tokens:
            positions = positions + 1
            further = replace(memory, positions=positions)
            hidden = model.draft(drafts[-1], hidden, model.rotation(positions), further)
            drafts.append(model.logits(hidden).argmax(-1))
        self.state.tokens[:, 1:][memory.seats] = torch.cat(drafts, dim=1)

    def _admit(self, request: Admission) -> None:
        state, seat = self.state, request.seat
        first = [request.tokens[-1], *[NO_DRAFT] * self.config.speculative_tokens]
        state.slots[seat], state.tokens[seat] = upload([request.slots, first], state.device)
        state.owner[seat].fill_(request.owner)
        state.position[seat].fill_(len(request.tokens) - 1)
        state.accepted[seat].fill_(1)  # Prefill leaves the state in the first slot.
        self.sampler.admit(request)
        if request.snapshot == NULL:
            state.states.index_fill_(0, self._first_slot(seat), 0)
        else:
            self._copy(request.snapshot, CACHED, request.slots[0], request.owner)

    def _compute(self, chunk: Chunk) -> None:
        state, model = self.state, self.model
        tokens = upload([chunk.tokens], state.device)
        end = chunk.start + len(chunk.tokens) - 1
        positions = torch.arange(chunk.start, end, device=state.device)[None]
        seats = upload([chunk.seat], state.device)
        memory = PrefillMemory(state, seats, positions, self._first_slot(chunk.seat), end)
        rotation = model.rotation(positions)
        hidden = model(tokens[:, :-1], rotation, memory)
        if self.config.speculative_tokens:
            # A cached block's last entry has seen the token that followed it in the request that
            # wrote it. For another request that can cost a draft, but never changes the output.
            memory.store(-1, *model.draft_keys_values(tokens[:, 1:], hidden, rotation))
        if chunk.snapshot != NULL:
            self._copy(chunk.slot, chunk.owner, chunk.snapshot, CACHED)

    def _first_slot(self, seat: int) -> Tensor:
        return self.state.guard.admit(self.state.slots[seat, :1], self.state.owner[seat])

    def _copy(self, source: int, source_owner: int, target: int, target_owner: int) -> None:
        values = [[source], [1], [source_owner], [target], [target_owner]]
        table, counts, owners, targets, target_owners = upload(values, self.state.device)
        rows = Rows(table[None], counts, owners, self.state.guard, self.copy_lookup)
        self.state.kernels.copy_state(self.state.states, rows, targets, target_owners)

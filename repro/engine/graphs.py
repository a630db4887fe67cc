"""CUDA graphs of the decode step, one set for each batch size, and the warm-up before them."""

import gc
from collections.abc import Callable
from functools import partial

import torch

from repro.engine.config import NULL
from repro.engine.executor import Executor
from repro.engine.sampler import Extras
from repro.engine.sequence import Sampling
from repro.engine.step import Admission, Chunk


def batch_sizes(most: int) -> list[int]:
    """Returns 1, 2, 4, 8, 12, 16, 24, 32 and so on, so that under a third of a batch is padding."""
    steps = sorted({1, 2, 4, *(base << shift for base in (8, 12) for shift in range(10))})
    return [*(size for size in steps if size < most), most]


class Graphs:
    """Runs a stage of the executor: from its graph if it has one, else eagerly."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self.captured: dict[tuple[object, ...], torch.cuda.CUDAGraph] = {}

    def run(self, stage: Callable[..., None], *arguments: object) -> None:
        if graph := self.captured.get((stage, *arguments)):
            graph.replay()
        else:
            stage(*arguments)

    def prepare(self) -> None:
        """Compiles every kernel now, so that no request looks like a hang.

        It all runs on the null request index, and so changes no state.
        """
        executor, config = self._executor, self._executor.config
        sizes = batch_sizes(config.max_num_seqs)
        nulls = [NULL] * config.width
        executor.restore([Admission(NULL, 0, nulls, [0], 1, 0, Sampling(max_tokens=1), NULL)])
        # Triton compiles a separate kernel for a single token, whose strides differ.
        for length in (1, 2):
            executor.compute([Chunk(NULL, 0, NULL, 0, [0] * (length + 1), NULL)])
        for size in sizes[:2]:
            for stage in self._stages(size):
                stage()
            executor.draw(size, Extras(penalties=True, truncation=True))
            executor.score(size)
        if config.graphs:
            self._capture(sizes)
        else:
            executor.forward(sizes[-1])  # A full batch may take other tiles.

    def _stages(self, size: int) -> list[partial[None]]:
        """Extras and logprobs run eagerly, between the graphs."""
        executor = self._executor
        return [
            partial(executor.forward, size),
            partial(executor.draw, size, Extras()),
            partial(executor.finish, size),
        ]

    def _capture(self, sizes: list[int]) -> None:
        # Destroying a graph spoils a capture, so an earlier engine's must not be collected in one.
        gc.collect()
        pool, side = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            # Smaller graphs then fit in the memory of the larger ones.
            for size in reversed(sizes):
                for stage in self._stages(size):
                    stage()  # A library sets itself up at its first call, which a graph forbids.
                for stage in self._stages(size):
                    graph = self.captured[stage.func, *stage.args] = torch.cuda.CUDAGraph()
                    graph.capture_begin(pool)
                    stage()
                    graph.capture_end()
        torch.cuda.current_stream().wait_stream(side)

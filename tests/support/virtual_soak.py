"""A whole soak, or a detector, in virtual time. Only the server and the monitors are stand-ins."""

import contextlib
from unittest import mock

from repro.core.events import Ready, Stopping
from repro.core.options import Options
from repro.runner import soak
from repro.runner.executor import Executor
from repro.runner.run import Run
from repro.shrink.target import ExecutorServer
from tests.support.virtual_time import VirtualLoop


@contextlib.asynccontextmanager
async def fake_boot(run, client, number, too_late):
    run.emit(Ready("", boot=number))
    yield mock.AsyncMock(**{"meter.return_value": {}})
    run.emit(Stopping(""))


def soaked(client_for, folder, prepare=lambda run: None, **given):
    """`client_for` takes the loop, and returns the transport to the simulated server."""
    target = {} if "url" in given else {"launch": "never run {port}"}
    options = Options(**{"out": str(folder), "seed": 1, **target, **given})
    with (
        mock.patch.object(soak, "running_server", fake_boot),
        contextlib.closing(VirtualLoop()) as loop,
    ):
        run = Run("soak", options, lambda _: None, loop.clock)
        prepare(run)
        with contextlib.closing(run.recorder):
            loop.run_until_complete(soak.Soak(run, client_for(loop)).one_boot())
    return run


def detected(client_for, goal, candidate):
    """Returns what the goal's detector finds when the real executor sends the candidate."""
    loop = VirtualLoop()
    transport = client_for(loop)
    executor = Executor(transport, loop.clock, lambda item: item, goal.profile, {})
    target = ExecutorServer(executor, transport, candidate.trace, goal, candidate.seconds)
    try:
        return loop.run_until_complete(goal.reproduction.detector(target))
    finally:
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()

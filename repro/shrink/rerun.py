"""Runs a folder's reproducer on another server.

The script is written anew from its trace, as nothing in a run folder is executed.
"""

import contextlib

from repro.analysis.faults.listing import Fault, is_lasting
from repro.client.operations import may_resend
from repro.core.options import Options
from repro.core.record import Record, RecordError
from repro.core.trace import request_in
from repro.shrink import history, script, state
from repro.shrink.shrinker import goal_for
from repro.shrink.target import Attempt, ShrinkTarget, StoppedError

LONGEST_SECONDS = 1800  # On a healthy server, a script sends all of its rounds.


class Rerun:
    def __init__(self, record: Record, fault: Fault) -> None:
        saved = state.read(record.folder)
        if not (saved and saved.reproducer and saved.signature == fault.signature):
            raise RecordError(f"{record.folder} has no reproducer of `{fault.signature}`.")
        self._record, self._fault, self.reproducer = record, fault, saved.reproducer
        # If so, what the script prints may quote the user's prompts.
        self.own_text = saved.own_text
        self._past = history.before(record, fault)
        self._target: ShrinkTarget | None = None
        self._interrupted = False

    def interrupt(self) -> None:
        self._interrupted = True
        if self._target:
            self._target.interrupt()

    def until_it_fails(self, options: Options, boots: int) -> list[Attempt]:
        """Stops early at the first boot that shows the fault."""
        found, goal = self.reproducer, goal_for(self._record, self._fault, self._past, options)
        for operation in found.trace.operations:
            if not may_resend(request_in(operation), goal.profile, options):
                raise RecordError(
                    f"Its route {operation.endpoint!r} may not be called on this server."
                )
        source = script.render(found.trace, goal, found.rounds)
        attempts: list[Attempt] = []
        if self._interrupted:
            raise StoppedError
        lasting = is_lasting(self._fault)
        self._target = ShrinkTarget(options, self._fault.signature, goal.profile, lasting)
        with contextlib.closing(self._target):
            while len(attempts) < boots and not any(attempt.hit for attempt in attempts):
                attempts.append(self._target.try_script(source, goal, True, LONGEST_SECONDS))
        return attempts

"""Runs one `shrink` of a run folder, from its fault to the verified script."""

import contextlib
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from repro.analysis.checks.reproduction import UncheckableError
from repro.analysis.durations import format_duration
from repro.analysis.faults.listing import Fault, is_lasting
from repro.analysis.wording import counted, fault_name
from repro.client.operations import may_resend
from repro.core.exchange import Exchange
from repro.core.options import TRAFFIC_FILES, Options, SetupError
from repro.core.profile import Profile
from repro.core.record import Record, write_json
from repro.core.request import Json
from repro.core.trace import key_of
from repro.runner.recorder import public
from repro.shrink import describe, files, flakiness, history, script
from repro.shrink.attempts import BUDGET_ATTEMPTS, Attempts, OutOfTimeError
from repro.shrink.candidates import InitialCandidates
from repro.shrink.goal import ShrinkGoal, reproduction_of, tokens_per_char
from repro.shrink.problem import complexity, digest
from repro.shrink.search import FEW_REQUESTS, Search
from repro.shrink.state import SCRIPT, SHRINK, BestCase, Reproducer, Shrink, file_digest
from repro.shrink.target import Attempt, ShrinkTarget, StoppedError, further_headers, secret_fields
from repro.workloads import features
from repro.workloads.features.feature import Risk

# The search for a first case may take this many times the recorded time to the fault.
FIND_TIMES = 8
SERVER_OPTIONS = ("defect", "flags", "launch", "env", "url", "served_model", "extra_body")


BOOTS, FEWER_BOOTS = 5, 3
# If a boot and its attempt take longer than this, a steady case gets the fewer boots.
EXPENSIVE_SECONDS = 20
MORE_ROUNDS = 4  # After a miss, the script is tried with this many times the rounds.


class Verification:
    def __init__(self, attempts: Attempts, boots: int | None, may_overrun: bool = False) -> None:
        self._attempts, self._goal, self._asked = attempts, attempts.goal, boots
        self._may_overrun = may_overrun

    def _each(self, best: BestCase) -> float:
        waited = self._goal.reproduction.extra_seconds
        return self._attempts.target.boot_seconds + flakiness.usual_seconds(best) + waited

    def boots(self, best: BestCase) -> int:
        if self._asked or best.missed:
            return self._asked or 2 * BOOTS
        return (
            FEWER_BOOTS
            if best.comes == "at once" and self._each(best) > EXPENSIVE_SECONDS
            else BOOTS
        )

    def seconds(self, best: BestCase) -> float:
        return 1.2 * self.boots(best) * self._each(best)

    def first_that_holds(self, cases: Sequence[BestCase]) -> Reproducer | None:
        """Verifies the simplest case first. If none is reliable, returns the best of them."""
        found: list[Reproducer] = []
        for best in cases:
            first = flakiness.rounds_to_ship(best)
            more = max(
                MORE_ROUNDS * first, flakiness.rounds_to_ship(replace(best, comes="by chance"))
            )
            for rounds in (first,) if best.missed else (first, more):
                if found and self._is_late(best):
                    break
                found.append(self._verify(best, rounds, rounds == first))
                if (last := found[-1]).hits and (best.missed or len(last.hits) >= 0.8 * last.tries):
                    return last
        most = max(found, key=lambda each: len(each.hits) / each.tries)
        # One hit in several tries may be luck.
        return most if len(most.hits) >= min(2, most.tries) else None

    def _is_late(self, best: BestCase) -> bool:
        limited = self._attempts.has_max_time and not self._may_overrun
        return limited and self._attempts.left < self._each(best)

    def _verify(self, best: BestCase, rounds: int, until_a_miss: bool) -> Reproducer:
        attempts, goal, trace = self._attempts, self._goal, best.trace
        source = script.render(trace, goal, rounds)
        longest = goal.longest_round(trace) + 4 * rounds * flakiness.round_seconds(best)
        results: list[Attempt] = []
        boots = self.boots(best)
        while len(results) < boots and not (results and self._is_late(best)):
            results.append(attempts.verify(source, longest))
            misses = sum(not result.hit for result in results)
            if misses > (0 if until_a_miss else 1) and not best.missed:
                break
        shown = [result for result in results if result.hit]
        hits = [result.hit for result in shown if result.hit]
        # Further rounds come after the verified ones, so they cannot make the script miss.
        rounds = max(rounds, flakiness.rounds_to_ship(replace(best, hits=hits or best.hits)))
        return Reproducer(
            trace=trace,
            source=script.render(trace, goal, rounds),
            rounds_sent=goal.rounds_to_send(rounds),
            controls=goal.controls(trace),
            longest_prompt=goal.longest_prompt(trace),
            rounds=rounds,
            lines=source.count("\n"),
            fresh=attempts.target.restarts,
            tries=len(results),
            hits=hits,
            said=shown[0].said if shown else "",
            log=shown[0].log if shown else "",
        )


def require_survivable(options: Options, fault: Fault) -> None:
    feature = features.by_name().get(fault.signature.partition(":")[2])
    if options.attached and feature and feature.risk is Risk.OWNER:
        raise SetupError(f"`{feature.name}` changes a server's state, so it needs --launch.")
    if options.attached and is_lasting(fault):
        raise SetupError(
            f"A server does not outlive this {fault_name([fault.kind])}, and one given by --url "
            "alone is never restarted. To shrink it, give its command: --launch 'CMD {port}'."
        )


def public_fields(options: Options) -> Json:
    """The fields of `--extra-body` that a script may hold."""
    secret = secret_fields(options)
    return {name: value for name, value in (options.extra_body or {}).items() if name not in secret}


def goal_for(
    record: Record, fault: Fault, past: Sequence[Exchange], options: Options
) -> ShrinkGoal:
    profile = record.info.profile or Profile()
    recorded = replace(record.info.options, extra_body=public_fields(options))
    return ShrinkGoal(
        reproduction_of(record, fault, past, recorded),
        profile,
        tokens_per_char(past, profile),
        model=options.served_model or (None if len(profile.models) == 1 else profile.model),
        needs_headers=bool(further_headers(options)),
        needs_secret_fields=bool(secret_fields(options)),
    )


def _spent(attempts: Attempts) -> str:
    tries = "1 try" if attempts.count == 1 else f"{attempts.count} tries"
    return f"{tries} and {format_duration(attempts.elapsed)}"


class Shrinker:
    def __init__(
        self, record: Record, fault: Fault, options: Options, say: Callable[[str], None]
    ) -> None:
        self._record, self._fault, self._options, self._say = record, fault, options, say
        self._profile = record.info.profile or Profile()
        self._target: ShrinkTarget | None = None
        self.state = self._resumed()
        self.interruptions = 0

    def _resumed(self) -> Shrink:
        state = files.state_for(self._record.folder, self._fault)
        given = public(self._options)
        server = file_digest(key_of([getattr(given, name) for name in SERVER_OPTIONS]))
        self._before = replace(state)
        if state.server != server:
            state.server, state.best, state.rejected, state.finished = server, None, [], False
        state.obstacle = ""
        return state

    def interrupt(self) -> None:
        self.interruptions += 1
        if self._target:
            self._target.interrupt()

    def run(self, max_time: float | None, boots: int | None, may_overrun: bool = False) -> None:
        """With `may_overrun`, the verification gets all of its boots even after `max_time`."""
        record, fault, state = self._record, self._fault, self.state
        past = history.before(record, fault)
        past = [each for each in past if may_resend(each.request, self._profile, self._options)]
        state.recorded = len(past)
        state.own_text = any(e.workload in TRAFFIC_FILES for e in past)
        try:
            goal = goal_for(record, fault, past, self._options)
        except UncheckableError as error:
            state.obstacle = f"No script can check for this fault, as {error}."
            self._save()
            return
        candidates = InitialCandidates(past, fault, goal, public_fields(self._options))
        lasting_harm = is_lasting(fault)
        self._target = ShrinkTarget(self._options, fault.signature, self._profile, lasting_harm)
        self._target.interruptions = self.interruptions
        attempts = Attempts(self._target, goal, max_time)
        with contextlib.closing(self._target):
            try:
                self._shrink(attempts, candidates, Verification(attempts, boots, may_overrun))
            except StoppedError:
                state.obstacle = "It was interrupted. The same command resumes it."
            finally:
                state.seconds = round(state.seconds + attempts.elapsed, 1)
                state.tries += attempts.count
                state.boots += self._target.boots
                if state.best is None:  # What was found on another server stays.
                    for name in ("server", "best", "rejected", "finished"):
                        setattr(state, name, getattr(self._before, name))
                files.keep_candidate(record.folder, state, goal)
                self._save()
        for signature, times in attempts.other_faults.most_common(3):
            self._say(f"{times} of the tries ended in another fault: `{signature}`.")

    def _shrink(
        self, attempts: Attempts, candidates: InitialCandidates, check: Verification
    ) -> None:
        state, told = self.state, [""]

        def save() -> None:
            self._save()
            if state.best:
                # A long list will be cut, and is then quicker to verify.
                most = attempts.budget / (
                    5 if len(state.best.trace.operations) > FEW_REQUESTS else 2
                )
                attempts.reserve = min(most, check.seconds(state.best))
                if told[0] != (
                    now := describe.shape(
                        state.best.trace, attempts.goal.longest_prompt(state.best.trace)
                    )
                ):
                    told[0] = now
                    self._say(f"Best so far: {now}.")

        search = Search(attempts, state, save)
        attempts.allow(FIND_TIMES * candidates.seconds)
        try:
            if state.best:
                self._say("Resuming from the best case so far.")
            elif not search.find(candidates.candidates(self._options.attached)):
                state.obstacle = self._not_found(attempts)
                return
            if not search.best.comes:
                search.begin()
            save()
            attempts.allow(
                BUDGET_ATTEMPTS
                * (attempts.target.boot_seconds + flakiness.usual_seconds(search.best))
            )
            if not state.finished:
                left = format_duration(max(0, attempts.left_to_search))
                self._say(f"{describe.pace(search.best)} Shrinking for {left} at most.")
                search.reduce()
                state.finished = True
                save()
        except OutOfTimeError:
            if not state.best:
                state.obstacle = (
                    f"The time was up before the {fault_name([self._fault.kind])} came back, after "
                    f"{_spent(attempts)}. A longer --max-time may find it."
                )
                return
            self._say("The time for shrinking is up. The same command goes on from here.")
        assert state.best
        where = "fresh boot" if attempts.target.restarts else "run"
        self._say(f"Verifying it on up to {counted(check.boots(search.best), where)}.")
        cases = {digest(b.trace): b for b in (search.best, state.best, *search.earlier[:1])}
        if found := check.first_that_holds(list(cases.values())):
            found.needs = search.proven_needs(found.trace) if state.finished else []
            self._keep_reproducer(found)
        else:
            state.best.comes, state.finished, state.rejected = "", False, []
            state.obstacle = "The fault showed in the search, but not when its script was verified."

    def _not_found(self, attempts: Attempts) -> str:
        name = fault_name([self._fault.kind])
        return (
            f"The {name} did not come back in {_spent(attempts)}, "
            "with parts of the recorded traffic and loops of them."
        )

    def _keep_reproducer(self, found: Reproducer) -> None:
        assert self._target and self._target.info
        info, state = self._target.info, self.state
        found.command, found.url = describe.command(info.options), info.options.url or ""
        found.server, found.flags, found.hardware = info.server, info.flags, info.hardware
        if state.best and found.trace != state.best.trace:
            state.finished &= complexity(found.trace) < complexity(state.best.trace)
            state.best = replace(state.best, trace=found.trace, hits=found.hits)
        state.reproducer = found
        files.keep(self._record.folder, SCRIPT, found.source, state)

    def _save(self) -> None:
        write_json(self._record.folder / SHRINK, self.state)

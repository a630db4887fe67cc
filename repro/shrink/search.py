"""Finds a case that shows the fault, learns how surely it does, and makes it simpler.

A try on a used boot is cheap, but what earlier tries left behind may have helped it. So a case
that was only seen there is provisional, until it or a simpler one shows on a fresh boot.
"""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from repro.core.trace import Trace
from repro.shrink import body_passes, flakiness, schema_pass, traffic_passes
from repro.shrink.attempts import BUDGET_ATTEMPTS, Attempts
from repro.shrink.candidates import Candidate
from repro.shrink.problem import Problem, complexity, digest, is_timed, least
from repro.shrink.state import BestCase, Needed, Shrink

PASSES: tuple[Callable[[Problem], None], ...] = (
    traffic_passes.one_request,
    traffic_passes.one_wave,
    traffic_passes.copies,
    traffic_passes.far_fewer_requests,
    traffic_passes.fewer_requests,
    traffic_passes.fewer_watched,
    traffic_passes.no_concurrency,
    traffic_passes.plain_timing,
    body_passes.only_length,
    body_passes.text_for_ids,
    body_passes.fewer_tools,
    body_passes.fewer_turns,
    body_passes.less_text,
    body_passes.no_sampling,
    body_passes.fewer_fields,
    schema_pass.smaller_schemas,
    body_passes.fewer_tokens,
)
FEW_REQUESTS, BURST, UNROLLED = 8, 5, 3
SAMPLES, MOST_SAMPLES = 3, 7
LEAST_PATIENCE, BEARABLE_SECONDS = 5.0, 10.0
# If an attempt and its boot take longer than this, the case is measured with one sample less.
EXPENSIVE_SECONDS = 10
# Provisional cases are confirmed once they have taken as long as this many boots.
PROVISIONAL_BOOTS = 4


class Search:
    def __init__(self, attempts: Attempts, state: Shrink, save: Callable[[], None]) -> None:
        self._attempts, self.goal, self._state, self._save = attempts, attempts.goal, state, save
        # These are provisional, and each is simpler than the one before.
        self._provisional: list[BestCase] = []
        self._rejected = {*state.rejected}
        self._confirms_at_once = False  # A used boot has misled, so no hit there is provisional.
        self._always_fresh = False  # A used boot has hidden the fault.
        self._tried_as_loop = self._tried_without_burst = False
        self.shortest: set[str] = set()
        self._confirmed_at = 0.0
        self._usual = flakiness.usual_seconds(state.best) if state.best else flakiness.LEAST_SECONDS
        self.earlier: list[BestCase] = []  # Verification falls back on these.

    @property
    def best(self) -> BestCase:
        found = self._provisional[-1] if self._provisional else self._state.best
        assert found
        return found

    @property
    def trace(self) -> Trace:
        return self.best.trace

    @property
    def looping(self) -> bool:
        return self.best.comes != "at once"

    def find(self, candidates: Iterable[Candidate]) -> bool:
        tried: set[tuple[str, float]] = set()
        clean_boots = 0  # The fresh boots that were sent the whole record and showed nothing.
        for candidate in candidates:
            if (
                not self.goal.fits(candidate.trace)
                or (digest(candidate.trace), candidate.seconds) in tried
            ):
                continue
            tried |= set() if candidate.fresh else {(digest(candidate.trace), candidate.seconds)}
            attempt = self._attempts.search(candidate.trace, candidate.seconds, candidate.fresh)
            if attempt.hit and not attempt.conclusive:
                # It may have needed all that the boot had served, or luck.
                seconds = flakiness.PATIENCE * max(attempt.boot_age, flakiness.LEAST_SECONDS)
                attempt = self._attempts.search(candidate.trace, seconds, fresh=True)
            if attempt.hit:
                self._keep(
                    BestCase(
                        trace=candidate.trace,
                        hits=[attempt.hit],
                        missed=clean_boots / (clean_boots + 1),
                    )
                )
                return True
            clean_boots += candidate.fresh
        return False

    def begin(self) -> None:
        """Measures the first case, or a loop of one request if that case is too slow."""
        found = self.best
        expensive = flakiness.usual_seconds(found) > self._attempts.budget / BUDGET_ATTEMPTS
        if expensive and found.hits[0].rounds > 1 and self._as_a_loop():
            if flakiness.usual_seconds(self.best) <= flakiness.PATIENCE * flakiness.usual_seconds(
                found
            ):
                return
            self._keep(found)  # The loop's quick hit was luck, so the first case stays.
        self.measure()

    def _try_without_burst(self) -> None:
        """A burst brings on a race sooner, but one request that takes some seconds is simpler."""
        if (
            self._tried_without_burst
            or self.best.comes != "by chance"
            or self.trace.requests < BURST
        ):
            return
        self._tried_without_burst = True
        quick, self._usual = self._usual, max(self._usual, BEARABLE_SECONDS)
        accepted = self.accepts(traffic_passes.as_one(self.trace))
        self._usual = max(quick, flakiness.usual_seconds(self.best)) if accepted else quick

    def measure(self) -> None:
        """Tries the best case again, to learn whether it shows at once, by a count or by chance."""
        best, attempts = self.best, self._attempts
        expensive = flakiness.usual_seconds(best) + attempts.target.boot_seconds > EXPENSIVE_SECONDS
        wanted = SAMPLES - expensive
        clean_boots, missed = round(best.missed / (1 - best.missed)), list[float]()
        while (
            len(best.hits) < wanted + bool(missed) and len(best.hits) + len(missed) < MOST_SAMPLES
        ):
            seconds = max(LEAST_PATIENCE, 2 * flakiness.PATIENCE * flakiness.usual_seconds(best))
            seconds *= 1 + bool(missed)  # The first hit may have been a lucky one.
            counting = best.hits[-1].rounds > 1  # A count starts with the boot.
            attempt = attempts.search(best.trace, seconds, counting or bool(clean_boots or missed))
            if not attempt.hit and not attempt.conclusive:
                attempt = attempts.search(best.trace, seconds, fresh=True)
                self._always_fresh |= bool(attempt.hit and attempt.hit.rounds == 1)
            best.hits += [attempt.hit] if attempt.hit else []
            missed += [] if attempt.hit else [seconds]
        best.comes = flakiness.how_it_comes(best.hits)
        best.missed = flakiness.share_of_boots_missed(best.hits, missed, clean_boots)
        self._usual = flakiness.usual_seconds(best)
        self._save()

    def reduce(self) -> None:
        """Runs the passes until none makes the case simpler."""
        self._run_passes()
        if self._unroll():
            self._run_passes()
        masked = body_passes.without_private_details(self.trace)
        if (
            masked != self.trace
            and not self.goal.reproduction.keeps_text
            and (found := self._shows(masked, True))
        ):
            self._keep(found[0])

    def _run_passes(self) -> None:
        before = None
        while before != (before := (digest(self.trace), self._confirms_at_once, self.looping)):
            self._try_without_burst()
            for each in PASSES:
                each(self)
                risked = self._attempts.elapsed - self._confirmed_at
                if risked > PROVISIONAL_BOOTS * self._attempts.target.boot_seconds:
                    self.confirm_provisional()
                many = len(self.trace.operations) > FEW_REQUESTS and not self.looping
                if each is traffic_passes.far_fewer_requests and many:
                    self._as_a_loop()
                if self.looping and not before[2]:
                    break
            self.confirm_provisional()

    def _unroll(self) -> bool:
        """A request that fails when it is sent the second or third time is a list, not a loop."""
        best = self.best
        rounds, *others = {hit.rounds for hit in best.hits}
        if others or best.comes != "by count" or rounds * best.trace.requests > UNROLLED:
            return False
        trace = best.trace.then(*[best.trace] * (rounds - 1))
        if hit := self._attempts.search(trace, fresh=True).hit:
            self._keep(replace(best, trace=trace, hits=[hit], comes="at once"))
        return hit is not None

    def _as_a_loop(self) -> bool:
        """Tries one request in a loop, since many requests may only be needed for their tokens."""
        loop, seconds = traffic_passes.as_one(self.trace), flakiness.usual_seconds(self.best)
        if self._tried_as_loop or self.trace.requests == 1 or not self.goal.fits(loop):
            return False
        self._tried_as_loop = True
        if hit := self._attempts.search(loop, flakiness.PATIENCE * seconds, fresh=True).hit:
            self._keep(BestCase(trace=loop, hits=[hit]))
            self.measure()
        return hit is not None

    def accepts(self, candidate: Trace) -> bool:
        if digest(candidate) in self._rejected or not self.goal.fits(candidate):
            return False
        if complexity(candidate) >= complexity(self.trace):
            return False
        found = self._shows(candidate, fresh=False)
        if found and not found[1] and self._confirms_at_once:
            found = self._shows(candidate, fresh=True)
        if found is None:
            self._reject(candidate)
        elif found[1]:
            self._keep(found[0])
        else:
            self._provisional.append(found[0])
        # A case that shows the fault sooner shortens the wait for later ones, and none extends it.
        if found and found[0].comes == "by chance":
            self._usual = min(self._usual, (self._usual + flakiness.usual_seconds(found[0])) / 2)
        return found is not None

    def _shows(self, trace: Trace, fresh: bool) -> tuple[BestCase, bool] | None:
        """Returns the case if it shows the fault, and whether that was on a fresh boot."""
        best, attempts = self.best, self._attempts
        seconds = flakiness.PATIENCE * self._usual if self.looping else 0
        fresh |= self._always_fresh or best.missed > 0 or best.comes == "by count"
        tries = (
            attempts.search(trace, seconds, fresh) for _ in range(flakiness.tries_to_reject(best))
        )
        if (attempt := next((each for each in tries if each.hit), None)) is None:
            return None
        assert attempt.hit
        hits, sure = [attempt.hit], attempt.conclusive
        # One hit may be luck, and lucky steps add up to a case that hardly ever fails.
        cheap = is_timed(trace) and attempt.serves and not fresh
        if (self.looping or cheap) and not best.missed:
            left = seconds + self._usual - attempt.hit.seconds
            again = attempts.search(trace, seconds and (seconds if fresh else left), fresh)
            if again.hit is None:
                return None
            hits, sure = [*hits, again.hit], sure or again.conclusive
        by_chance = best.comes == "by count" and flakiness.how_it_comes(hits) == "by chance"
        comes = "by chance" if by_chance and len(hits) > 1 else best.comes
        return replace(best, trace=trace, hits=hits, comes=comes), sure

    def confirm_provisional(self) -> None:
        """Tries the provisional cases on a fresh boot, and goes back to the last that holds."""
        provisional, self._provisional = self._provisional, []

        def holds(back: int) -> bool:
            found = provisional[-back]
            hit = self._attempts.search(
                found.trace, flakiness.PATIENCE * self._usual, fresh=True
            ).hit
            if hit is None:
                self._reject(found.trace)
            elif hit.rounds > 1 and found.comes == "at once":  # It was a race, or a count.
                self._reject(found.trace)
                self._keep(BestCase(trace=found.trace, hits=[hit]))
            else:
                self._keep(replace(found, hits=[*found.hits, hit]))
            return hit is not None

        if provisional and not holds(1):
            self._confirms_at_once = True
            least(1, len(provisional) + 1, holds)
        self._confirmed_at = self._attempts.elapsed
        if not self.best.comes:
            self.measure()

    def proven_needs(self, trace: Trace) -> list[Needed]:
        """Returns the things whose removal from this very trace made the fault disappear."""
        smaller = list(filter(self.goal.fits, traffic_passes.each_one_less(trace)))
        needs: list[Needed] = []
        if smaller and all(digest(each) in self._rejected for each in smaller):
            needs.append("each request")
        if trace.concurrency > 1 and digest(traffic_passes.serial(trace)) in self._rejected:
            needs.append("concurrency")
        if (plain := body_passes.greedy(trace)) != trace and digest(plain) in self._rejected:
            needs.append("sampling")
        return needs

    def _keep(self, best: BestCase) -> None:
        if self._state.best:
            self.earlier.append(self._state.best)
        self._state.best, self._provisional = best, []
        self._confirmed_at = self._attempts.elapsed
        self._save()

    def _reject(self, trace: Trace) -> None:
        self._rejected.add(digest(trace))
        self._state.rejected.append(digest(trace))

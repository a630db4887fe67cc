"""What a check is given and what it returns."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, StrEnum, auto
from typing import ClassVar, TypeVar

from msgspec import Struct

from repro.analysis.checks.reproduction import RecordedFault, Reproduction
from repro.analysis.oracles.comparison import ReplyDiff
from repro.analysis.oracles.follow_up import FollowUpQueue, Impact, Priority, Shows, measure_impact
from repro.core.events import Event, ProfileLearned, Ready, Sample
from repro.core.exchange import Exchange
from repro.core.profile import Profile
from repro.core.record import RunInfo, Started

MAX_OCCURRENCES = 1000  # No more occurrences of one fault are kept.


CROWDED = "other people's traffic was on the server"
# After this many findings with one signature, only one is kept for each stretch of these seconds,
# and it counts the others.
MOST_FINDINGS, FOLD_SECONDS = 1000, 10
C = TypeVar("C", bound="Check")
FindingKey = tuple[str, str]  # A finding's kind and signature.


class Verdict(StrEnum):
    PASS = "pass"
    UNKNOWN = "unknown"
    FAIL = "fail"


class Severity(Enum):
    FATAL = auto()  # The server is lost. Whatever else is seen with it is its symptom.
    SERIOUS = auto()  # It ends a soak.
    MILD = auto()  # The server usually survives it, so a soak goes on to look for something worse.
    STANDING = auto()  # The server is always so. It is no incident, and does not even pause a soak.


@dataclass(frozen=True)
class FaultKind:
    name: str
    rank: int  # Among the kinds that are seen together, the lowest rank names the fault.
    happened: str  # It opens the verdict.
    grounds: str  # It tells the reader why the server is to blame.
    severity: Severity = Severity.SERIOUS
    noun: str = ""  # It follows "the". Left empty, it is the name.
    lasting: bool = False  # A server that has shown it is of no use until it is restarted.
    seen_late: bool = False  # It is seen on a canary, some unknown time after its cause.


class Result(Struct, omit_defaults=True):
    name: str
    verdict: Verdict
    reason: str
    figures: dict[str, float] = {}


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One symptom. Findings that are close in time are joined into a fault."""

    kind: str
    t: float  # The time at which it was seen.
    summary: str
    signature: str
    weight: int = 0  # Among findings of one kind, the heaviest names the fault.
    since: float | None = None  # The time at which it began, if that was earlier.
    request: int | None = None
    # The time at which that request ended. Its controls may have come much later.
    happened: float | None = None
    # It is set if the fault is only known to lie between this and `happened`.
    not_before: float | None = None
    impact: Impact = field(default_factory=Impact)
    # The ids and end times of other requests with the same symptom. Most of them never get a
    # control.
    alike: dict[int, float] = field(default_factory=dict)
    reply_diff: ReplyDiff | None = None
    count: int = 1

    @property
    def onset(self) -> float:
        return self.t if self.since is None else self.since

    @property
    def key(self) -> FindingKey:
        """The repeats of one fault have the same key."""
        return self.kind, self.signature


@dataclass
class Moment:
    """The time of the record's latest line, which all checks share."""

    t: float = 0


class Check:
    """Override `review` to see each exchange, and the `on_` methods for the other lines.

    A built-in check's docstring is its entry in the manual. There a name in braces is replaced by
    that value of `thresholds.py`.
    """

    name: str  # Up to a slash, it is also the name of its kind.
    kind: ClassVar[FaultKind]
    other_kinds: ClassVar[tuple[str, ...]] = ()  # It may also report these, which others own.
    needs_traffic = True  # Otherwise `repro watch` runs it too.

    def __init__(self, info: RunInfo) -> None:
        self.info = info
        self.profile, self.moment = Profile(), Moment()  # The runner keeps both up to date.
        self.peers: Sequence[Check] = ()  # All checks of the run.
        # It is told the subject, the name and the size of each deviation that the check measures.
        self.on_nearness: Callable[[Check, Exchange, str, float], None] = lambda *_: None
        self.findings: list[Finding] = []
        self.follow_ups = FollowUpQueue()
        self._followed: set[str] = set()
        self._findings_held = Counter[str]()  # The number of findings with each signature.
        # The index of each signature's last finding in this boot.
        self._last_held_at: dict[str, int] = {}
        self._suspects: defaultdict[str, dict[int, float]] = defaultdict(dict)
        self.boot()

    @property
    def now(self) -> float:
        return self.moment.t

    def peer(self, kind: type[C]) -> C:
        """Another check, whose measurements this one builds on."""
        return next(check for check in self.peers if isinstance(check, kind))

    def on_event(self, event: Event) -> None:
        """A monitor, or the harness, has something to say."""

    def on_sample(self, sample: Sample) -> None:
        """A monitor has taken a reading."""

    def on_start(self, started: Started) -> None:
        """A request is being sent."""

    def review(self, exchange: Exchange) -> None:
        """A request has ended, however it did."""

    def on_lost(self, exchange: Exchange) -> None:
        """A request has ended that is not reviewed, since the harness stalled during it."""

    def boot(self) -> None:
        """Set up what holds for one boot of the server only."""

    def feed_event(self, event: Event) -> None:
        if isinstance(event, Ready):
            self.follow_ups = FollowUpQueue()
            self._last_held_at.clear()
            self.boot()
        elif isinstance(event, ProfileLearned):
            self.profile = event.profile
        self.on_event(event)

    def finish(self) -> None:
        """The record has ended: settle whatever was waiting for more."""

    def otherwise(self) -> tuple[Verdict, str]:
        """The result when there is no finding. No evidence is not a pass."""
        return Verdict.UNKNOWN, "the check does not say what it looked at"

    @classmethod
    def result_names(cls) -> list[str]:
        return [cls.name]

    @classmethod
    def reproduction(cls, fault: RecordedFault) -> Reproduction | None:
        """Says how a script finds this fault. None if it is another check's of the same kind."""
        return None

    @classmethod
    def can_repeat(cls, cause: str) -> bool:
        """Whether a server can show this fault again with no restart, though it harms everyone."""
        return False

    def report(
        self,
        subject: Exchange,
        summary: str,
        signature: str,
        shows: Shows | None = None,
        impact: Impact | None = None,
        reply_diff: ReplyDiff | None = None,
        kind: str = "",
    ) -> None:
        """Reports a fault in `subject`.

        If `shows` can recognise the symptom, the first finding with this signature is followed up,
        to learn whom the fault harms.
        """
        finding = Finding(
            kind=kind or self.name.partition("/")[0],
            t=self.now,
            summary=summary,
            signature=signature,
            request=subject.id,
            happened=subject.ended,
            impact=impact or Impact(),
            alike=self._suspects[signature],
            reply_diff=reply_diff,
        )
        self.hold(finding)
        if shows and signature not in self._followed:
            self._followed.add(signature)
            steps = measure_impact(subject, shows, self.profile, finding.impact)
            self.follow_ups.open(f"{self.name}: aftermath", subject, steps, Priority.IMPACT)

    def hold(self, finding: Finding) -> None:
        """Keeps a finding. Endless repeats are only counted, or they would fill our memory."""
        signature, findings = finding.signature, self.findings
        at = self._last_held_at.get(signature)
        many = self._findings_held[signature] >= MOST_FINDINGS
        if many and at is not None and finding.t - findings[at].t < FOLD_SECONDS:
            findings[at] = replace(findings[at], count=findings[at].count + 1)
            return
        self._findings_held[signature] += 1
        self._last_held_at[signature] = len(findings)
        findings.append(finding)

    def results(self) -> list[Result]:
        if self.findings:
            heaviest = max(self.findings, key=lambda finding: finding.weight)
            return [Result(self.name, Verdict.FAIL, heaviest.summary)]
        return [Result(self.name, *self.otherwise())]

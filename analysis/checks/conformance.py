"""`conformance`: a feature is always broken, or is accepted and provably ignored.

The check runs each feature's trial again over the recorded replies, and keeps the feature table.
"""

import json
import shlex
from collections.abc import Generator
from dataclasses import dataclass

from msgspec import Struct

from repro.analysis.checks import feature_reproduction
from repro.analysis.checks.base import Check, FaultKind, Result, Severity, Verdict
from repro.analysis.checks.crash import announces_death
from repro.analysis.checks.reproduction import RecordedFault, Reproduction
from repro.analysis.thresholds import CANNED_PROMPTS
from repro.client.operations import as_sent
from repro.core.exchange import Exchange
from repro.core.record import RunInfo
from repro.core.reply import Outcome, Reply
from repro.core.request import PROBE, Json, Request
from repro.monitors.logs.fatal_rules import ANNOUNCEMENTS
from repro.servers import named
from repro.workloads.features import by_name, planning, used_in
from repro.workloads.features.feature import Feature, Group
from repro.workloads.features.replies import SDKS
from repro.workloads.features.trial import (
    BROKEN,
    IGNORED,
    REFUSED,
    UNTESTED,
    WORKS,
    differ,
    is_refusal,
    what_came,
)
from repro.workloads.plan import Permissions

WRONG = (IGNORED, BROKEN)
CACHE_KEY = "divergence/cache_key"
LONGEST_BODY = 6000  # The table holds no request of more characters than this.


class FeatureRow(Struct, omit_defaults=True):
    name: str
    status: str
    detail: str = ""
    route: str = ""  # With `body`, this is a request that shows the status.
    body: Json = {}

    @property
    def command(self) -> str:
        body = shlex.quote(json.dumps(self.body))
        return (
            f"curl \"$URL\"{shlex.quote(self.route)} -H 'Content-Type: application/json' -d {body}"
        )


@dataclass
class OpenTrial:
    steps: Generator[Request, Reply, tuple[str, str]]
    awaited: Request
    exchanges: list[Exchange]


def _same(one: Request, other: Request) -> bool:
    fields = ("endpoint", "messages", "prompt", "tools", "params", "stream")
    return all(getattr(one, name) == getattr(other, name) for name in fields)


class Conformance(Check):
    """A feature is always broken, or is accepted and provably ignored.

    So is a reply that the official SDKs would misread. A gap that the server's makers document is
    no fault. Nor is an ignored feature that the API does not promise, or one of a server that gives
    every prompt the same reply. It does not decide an experiment if all arms have it.

    `divergence/cache_key` fails if a prompt hits the cache of another salt, image, adapter or
    model. That is a fault of the kind `divergence`, which is not mild.
    """

    name = "conformance"
    kind = FaultKind(
        "conformance",
        rank=150,
        happened="The server does not keep to the API",
        grounds="The server accepted the request, and its own replies show what went wrong.",
        severity=Severity.STANDING,
        noun="conformance fault",
    )
    other_kinds = ("protocol", "divergence")

    def __init__(self, info: RunInfo) -> None:
        super().__init__(info)
        self._rows: dict[str, FeatureRow] = {}
        self._trial: OpenTrial | None = None
        self._last_conversation = 0
        self._first_replies: dict[bytes, Reply] = {}  # These are kept until two of them differ.
        self._has_a_model = False

    def status(self, feature: Feature) -> str:
        return self._rows[feature.name].status if feature.name in self._rows else UNTESTED

    def excuse(self, feature: Feature) -> str | None:
        """Says why it is no fault if this server does not keep to the feature."""
        documented = named(self.profile.dialect).documented_gaps.get(feature.name)
        unpromised = not feature.promised and self.status(feature) != WORKS
        if not self._has_a_model and len(self._first_replies) == CANNED_PROMPTS:
            return "the server gives every prompt the same reply, so it may have no model"
        return documented or ("the API does not promise it" if unpromised else None)

    def review(self, exchange: Exchange) -> None:
        for quirk in (quirk for choice in exchange.reply.choices for quirk in choice.quirks):
            words = f"The official SDKs cannot read a reply rightly: {quirk}"
            self.note(SDKS, BROKEN, words, exchange)
            if not any(finding.signature == quirk for finding in self.findings):
                self.report(exchange, f"{words}.", quirk)
        request = exchange.request
        if not (self._has_a_model or request.features) and exchange.completed:
            first = next(iter(self._first_replies.values()), exchange.reply)
            self._has_a_model = differ(first, exchange.reply)
            if len(self._first_replies) < CANNED_PROMPTS:
                self._first_replies[exchange.key] = exchange.reply
        if request.tag == PROBE and not exchange.control:
            for feature in used_in(request):
                (self._follow if request.is_trial else self._note_first_use)(feature, exchange)

    def _note_first_use(self, feature: Feature, exchange: Exchange) -> None:
        if is_refusal(exchange.reply, feature.refusal):
            self.note(feature, REFUSED, what_came(exchange.reply), exchange)
        elif exchange.completed and feature.name not in self._rows:
            words = "it was accepted, and the run ended before its trial did"
            self.note(feature, UNTESTED, words, exchange)

    def _follow(self, feature: Feature, exchange: Exchange) -> None:
        """A trial is dropped if the record holds other requests than this release would send."""
        if exchange.conversation != self._last_conversation:
            self._last_conversation, self._trial = exchange.conversation, None
            if not isinstance(feature.ways(self.profile), str):
                steps = planning.trial_of(feature, self.profile, exchange.request.code_word)
                self._trial = OpenTrial(steps, next(steps), [])
        if self._trial is None or exchange.reply.outcome is Outcome.BUSY:
            return  # The executor sends it again.
        trial = self._trial
        # Another request in between may have changed the state that the trial is about.
        disturbed = bool(trial.exchanges) and exchange.id != trial.exchanges[-1].id + 1
        if not _same(trial.awaited, exchange.request) or (
            disturbed and feature.group is Group.STATE
        ):
            self._trial = None
            return
        trial.exchanges.append(exchange)
        try:
            trial.awaited = trial.steps.send(exchange.reply)
        except StopIteration as end:
            self._trial = None
            status, words = end.value
            self._conclude(feature, status, words, trial.exchanges)

    def _conclude(self, feature: Feature, status: str, words: str, seen: list[Exchange]) -> None:
        failed = [each for each in seen if each.reply.error or each.reply.malformed]
        if status in WRONG:  # A trial may go on past a refusal, which is then not what went wrong.
            failed = [each for each in failed if not is_refusal(each.reply, feature.refusal)]
        subject = (failed if status in (BROKEN, REFUSED) and failed else self._telling(seen))[-1]
        died = any(announces_death(each.reply, ANNOUNCEMENTS.pattern) for each in failed)
        if status in WRONG and (died or any(each.reply.chunk_ms for each in failed)):
            self.note(feature, BROKEN, words, subject)  # Another check has reported it.
        elif status in WRONG:
            self.report_wrong(feature, status, words, subject)
        elif self.status(feature) != WORKS:
            self.note(feature, status, words, subject)

    def _telling(self, seen: list[Exchange]) -> list[Exchange]:
        """A trial's requests that use the feature, and are not only there for comparison."""
        feature = used_in(seen[0].request)[0]
        plain, used = planning.trial_arguments(feature, self.profile, seen[0].request.code_word)
        usual = plain["body"]
        changed = {
            name for each in used for name, v in each["body"].items() if v != usual.get(name)
        }
        telling = changed - usual.keys() or changed

        def uses_it(exchange: Exchange) -> bool:
            body = as_sent(exchange.request, self.profile)["body"]
            differing = {name for name, value in body.items() if value != usual.get(name)}
            return bool(differing & telling if telling else differing)

        left = [each for each in seen if each.reply.outcome is Outcome.CANCELLED]
        return left or [each for each in seen if each.completed and uses_it(each)] or seen

    def note(self, feature: Feature, status: str, detail: str, subject: Exchange) -> None:
        """Fills in the feature's row. One that says what went wrong stays."""
        if self.status(feature) in WRONG:
            return
        sent = as_sent(subject.request, self.profile)
        body = {"model": self.profile.model} | sent["body"]
        ours = subject.workload not in self.info.users_workloads and not subject.control
        shown = (sent["route"], body) if ours and len(str(body)) <= LONGEST_BODY else ("", {})
        self._rows[feature.name] = FeatureRow(feature.name, status, detail, *shown)

    def report_wrong(
        self, feature: Feature, status: str, words: str, subject: Exchange, has_worked: bool = False
    ) -> None:
        """A feature gets one fault, of the kind that its first failure shows."""
        if self.status(feature) in WRONG:
            return
        has_worked |= self.status(feature) == WORKS
        if (status == IGNORED or feature.name in named(self.profile.dialect).documented_gaps) and (
            excuse := self.excuse(feature)
        ):
            self.note(feature, status, f"{words}. That is no fault: {excuse}", subject)
            return
        kind = "divergence" if feature.in_cache_key else "protocol" if has_worked else self.name
        words += ", though the feature has worked before" * has_worked
        self.note(feature, BROKEN if has_worked else status, words, subject)
        self.report(subject, f"{feature.name}: {words}.", feature.name, kind=kind)

    def table(self) -> list[FeatureRow]:
        """It is empty if no feature was tried."""
        statuses = {name: row.status for name, row in self._rows.items()}
        allowed = Permissions.of(self.info.options)

        def untried(feature: Feature) -> FeatureRow:
            reason = planning.obstacle(feature, self.profile, allowed, statuses)
            capped = ", or --max-tokens cut it short" * bool(self.info.options.max_tokens)
            return FeatureRow(
                feature.name, UNTESTED, reason or f"the run did not get to it{capped}"
            )

        features = by_name().values() if self._rows or self._last_conversation else ()
        return [self._rows.get(feature.name) or untried(feature) for feature in features]

    def results(self) -> list[Result]:
        works = [each for each in by_name().values() if self.status(each) == WORKS]
        results = {self.name: (Verdict.UNKNOWN, "no feature's trial came to an end")}
        if works:
            results[self.name] = Verdict.PASS, f"{len(works)} features took effect"
        if keys := [feature.name for feature in works if feature.in_cache_key]:
            results[CACHE_KEY] = Verdict.PASS, f"the server has {' and '.join(keys)}"
        for finding in self.findings[::-1]:
            if name := {self.name: self.name, "divergence": CACHE_KEY}.get(finding.kind):
                results[name] = Verdict.FAIL, finding.summary
        return [Result(name, *result) for name, result in results.items()]

    @classmethod
    def result_names(cls) -> list[str]:
        return [cls.name, CACHE_KEY]

    @classmethod
    def reproduction(cls, fault: RecordedFault) -> Reproduction | None:
        return feature_reproduction.reproduction(fault)

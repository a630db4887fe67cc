"""`protocol/contract`: holds every reply to the rules of the features that its request uses."""

from collections import Counter, defaultdict

from repro.analysis.checks.base import Check, Result, Verdict
from repro.analysis.checks.conformance import WRONG, Conformance
from repro.analysis.checks.replies import ProtocolRules
from repro.analysis.oracles.follow_up import FollowUp, Priority, again, ask
from repro.analysis.thresholds import KEPT_BEFORE
from repro.client.operations import as_sent
from repro.core.exchange import Exchange
from repro.core.record import RunInfo
from repro.core.reply import Outcome
from repro.core.request import PROBE, Json
from repro.workloads.features import by_name
from repro.workloads.features.feature import Feature, Rule
from repro.workloads.features.trial import WORKS

# These features have results of their own, which `--require` may name.
OWN_RESULTS = {"stop string": "protocol/stop", "JSON schema": "protocol/structured"}


class Contract(Check):
    """A reply breaks the rule of a feature that has worked in {KEPT_BEFORE} replies.

    The rules hold for all traffic, the user's included:

    - There are as many choices as `n` and a batch of prompts ask for.
    - The usage adds up, and gives no more cached tokens than the prompt has.
    - Logprobs have an entry for each token, whose tokens and `bytes` spell the text.
    - The text holds no stop string.
    - Structured output fits a `strict` schema, or if cut short is the prefix of a text that does.
    - Tool calls obey `tool_choice`, and have a name, an id of their own and the matching finish
      reason. A forced call's arguments are JSON, and fit a `strict` schema.
    """

    name = "protocol/contract"
    kind = ProtocolRules.kind

    def __init__(self, info: RunInfo) -> None:
        super().__init__(info)
        self._kept = Counter[str]()
        self._features: defaultdict[Rule, list[Feature]] = defaultdict(list)
        for feature in by_name().values():
            if feature.rule:
                self._features[feature.rule].append(feature)

    def _body(self, exchange: Exchange) -> Json:
        body: Json = as_sent(exchange.request, self.profile)["body"]
        return body | (self.info.options.extra_body or {})

    def review(self, exchange: Exchange) -> None:
        request, reply = exchange.request, exchange.reply
        if (
            request.tag == PROBE
            or reply.malformed
            or exchange.control
            or exchange.workload == "preflight"
        ):
            return
        if reply.outcome not in (Outcome.COMPLETED, Outcome.CANCELLED):
            return
        body = self._body(exchange)
        for rule, features in self._features.items():
            if (wrong := rule(body, reply)) is not None:
                feature = next((f for f in features if f.name in request.features), features[0])
                if wrong and self._follows_from(feature, features[0]):
                    self._look_into(features[0], rule, wrong, exchange)
                elif wrong:
                    self._look_into(feature, rule, wrong, exchange)
                else:
                    self._kept[feature.name] += 1

    def _follows_from(self, feature: Feature, base: Feature) -> bool:
        """If a special case of a feature has worked, a lapse of their one rule is the feature's."""
        return feature.needs == base.name and self.peer(Conformance).status(feature) == WORKS

    def _look_into(self, feature: Feature, rule: Rule, wrong: str, subject: Exchange) -> None:
        table, name = self.peer(Conformance), f"{self.name}: {feature.name}"
        if table.status(feature) in WRONG or self.follow_ups.has(name):
            return
        if table.status(feature) == WORKS or self._kept[feature.name] >= KEPT_BEFORE:
            table.report_wrong(feature, feature.violated, wrong, subject, has_worked=True)
        else:
            steps = self._resend(feature, rule, wrong, subject)
            self.follow_ups.open(name, subject, steps, Priority.SUSPECT)

    def _resend(self, feature: Feature, rule: Rule, wrong: str, subject: Exchange) -> FollowUp:
        """Tells a feature that is always broken from one that has failed once."""
        retry = yield from ask("the same again", again(subject))
        has_worked = rule(self._body(retry), retry.reply) == ""
        self.peer(Conformance).report_wrong(feature, feature.violated, wrong, subject, has_worked)

    def results(self) -> list[Result]:
        table = self.peer(Conformance)
        failed = {f.signature: f.summary for f in table.findings if f.kind == self.kind.name}
        results = []
        for feature, name in OWN_RESULTS.items():
            status = table.status(by_name()[feature])
            if feature in failed:
                results.append(Result(name, Verdict.FAIL, failed.pop(feature)))
            elif status == WORKS or (self._kept[feature] and status not in WRONG):
                results.append(Result(name, Verdict.PASS, f"every reply kept to its {feature}"))
            else:
                results.append(Result(name, Verdict.UNKNOWN, f"`{feature}` is {status}"))
        if failed:
            return [Result(self.name, Verdict.FAIL, next(iter(failed.values()))), *results]
        if not self._kept:
            return [Result(self.name, Verdict.UNKNOWN, "no rule applied to any reply"), *results]
        words = f"replies kept to {len(self._kept)} rules, {self._kept.total():,} times in all"
        return [Result(self.name, Verdict.PASS, words), *results]

    @classmethod
    def result_names(cls) -> list[str]:
        return [cls.name, *OWN_RESULTS.values()]

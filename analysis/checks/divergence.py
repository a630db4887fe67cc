"""`divergence`: the same prompt gives other logprobs, by more than this server's rounding.

The reference is always the request sent uncached and alone. It is compared with a cache hit, a
batch and a later run. Decoding is compared with a prefill of the reply's own first tokens.
"""

from collections import OrderedDict
from statistics import fmean

from msgspec.structs import replace

from repro.analysis.checks import divergence_reproduction
from repro.analysis.checks.base import CROWDED, Check, FaultKind, Result, Verdict
from repro.analysis.checks.reproduction import RecordedFault, Reproduction
from repro.analysis.oracles.comparison import (
    compare,
    first_difference,
    peak_shift,
    quoted,
    side_by_side,
    tokens_with_logprobs,
)
from repro.analysis.oracles.follow_up import FollowUp, Priority, again, ask, uncached
from repro.analysis.oracles.noise import ComparisonKind, NoiseModel
from repro.analysis.oracles.pairs import (
    WORDS,
    Pair,
    TextComparisons,
    comparison_kind,
    describe_difference,
)
from repro.analysis.thresholds import LEAST_COMPARISONS, LEAST_COVERAGE
from repro.core.exchange import Exchange
from repro.core.record import RunInfo
from repro.servers import named
from repro.workloads.features import used_in
from repro.workloads.kit import probes

CONTROL_SECONDS = 2  # A prompt that takes longer to prefill is only recomputed now and then.
CONTROL_TOKENS = 64
# A reply is cut after so many tokens, and continued by a prefill.
CUTS = (1, 7, 14, 1, 4, 11, 2, 9)
MAX_LATEST, MAX_SUSPECTS = 256, 32
NOISE_REPEATS = 3  # A suspect's prompt is repeated this often, to measure the noise at its length.
KL_COMPARISONS = 8  # `--max-kl` waits for this many comparisons, unless the run ends first.
UNTRIED = {
    ComparisonKind.FIRST_RUN: "too few requests were repeated",
    ComparisonKind.BATCHED: "too few replies from a batch could be held against one made alone",
    ComparisonKind.DECODE: "no reply could be continued token for token by a raw completion",
    ComparisonKind.PROMPT_HIT: "too few cache hits were proven and recomputed",
    ComparisonKind.GENERATED_HIT: "too few cache hits on generated text were proven and recomputed",
}


class Divergence(Check):
    """Two ways of computing the same tokens give other logprobs, by more than the server's noise.

    `repeat` compares an isolated request with its earlier runs, `batch` a reply in a batch with the
    same alone, and `decode` decoding with a prefill of the same tokens, which needs raw
    completions. `cache` and `generated` compare a proven cache hit on prompt text or generated text
    with an uncached run.

    Two replies are compared on their top 10 logprobs, up to the first token in which they differ,
    without near ties. The verdict rests on the shift. KL divergence would not do, because it is
    near zero wherever the model is confident, however damaged its state is. It is still reported,
    and `--max-kl` makes a mean above that value a fault.

    The noise for one comparison is the upper quartile of the shifts that the others measured at a
    similar length, so a fault cannot raise its own threshold. A comparison stands out if its peak
    is {TIMES_NOISE.peak} times the noise, or its mean {TIMES_NOISE.mean} times, and it exceeds a
    floor. The floor for the peak is 0.02 nats for a server that agrees like float32 on every path
    involved, 0.25 if it does so on others, 0.5 if it rounds visibly, and 2.5 if no other path was
    compared. The floors are up to ten times lower for a model whose logprobs lie closer together.

    One prompt is a fault if it is far out on a quiet server, and four if they are barely out on a
    noisy one. So are the means of most of {DRIFTING_PROMPTS} or more prompts. A pass takes
    {LEAST_COMPARISONS} comparisons, and real logprobs for {LEAST_COVERAGE:.0%} of the tokens. If
    isolated repeats often differ by over {MOST_ROUNDING} nats, the server does not agree with
    itself, and the result is `unknown`.

    Without logprobs, it is a fault only if {EARLY_SHARE:.0%} of {EARLY_PROMPTS} replies differ from
    the first word, on a server that otherwise repeats itself.
    """

    name = "divergence"
    kind = FaultKind(
        "divergence",
        rank=90,
        happened="The server diverged from itself",
        grounds="The server was compared with itself, and with its own rounding noise.",
    )

    def boot(self) -> None:
        self.noise = NoiseModel()
        # The latest isolated run of each prompt.
        self._latest: OrderedDict[bytes, Exchange] = OrderedDict()
        self._worst: dict[ComparisonKind, Pair] = {}
        self._suspect_pairs: dict[ComparisonKind, list[Pair]] = {
            kind: [] for kind in ComparisonKind
        }
        # These count only the replies that were asked for logprobs.
        self._tokens = self._tokens_with_logprobs = 0
        self._texts = TextComparisons()
        self._repeated: set[int] = set()  # The suspects whose prompt was repeated for its noise.
        self._cuts = 0
        self._continuable = self._crowded = False

    def __init__(self, info: RunInfo) -> None:
        super().__init__(info)
        self._max_kl: float | None = info.options.max_kl
        self._failed: dict[ComparisonKind, str] = {}

    def review(self, exchange: Exchange) -> None:
        request = exchange.request
        if not (exchange.is_subject and request.greedy) or request.tools:
            return
        if not all(feature.cacheable for feature in used_in(request)):
            return  # It cannot be known whether such a request was served from the cache.
        self._crowded |= exchange.foreign_traffic
        if request.logprobs and not exchange.reply.reasoned:  # Reasoning may rightly have none.
            self._tokens += exchange.reply.generated
            self._tokens_with_logprobs += tokens_with_logprobs(exchange.reply)
        kind = comparison_kind(exchange)
        latest = self._remember(exchange)
        steady = latest is not None and self._alike(latest, exchange)
        if latest and steady:
            self._compare(ComparisonKind.LAST_RUN, exchange, latest)
        if exchange.first_run and not (steady and latest is exchange.first_run):
            self._compare(kind, exchange, exchange.first_run)
        elif kind is not ComparisonKind.FIRST_RUN and self._is_worth_a_control(exchange):
            name = f"divergence/{kind}: {request.tag}"
            self.follow_ups.open(name, exchange, self._recompute(kind, exchange), Priority.ROUTINE)
        if (
            kind is ComparisonKind.FIRST_RUN
            and exchange.first_run is None
            and self._is_decoded_plainly(exchange)
        ):
            self.follow_ups.open(
                "divergence/decode", exchange, self._prefill(exchange), Priority.ROUTINE
            )

    def _remember(self, exchange: Exchange) -> Exchange | None:
        if not exchange.alone:
            return None
        latest = self._latest.pop(exchange.key, None)
        self._latest[exchange.key] = exchange
        if len(self._latest) > MAX_LATEST:
            self._latest.popitem(last=False)
        return latest

    def _alike(self, earlier: Exchange, later: Exchange) -> bool:
        """Whether the cache did the same for both."""
        if self.profile.cold_switch and earlier.request.cold and later.request.cold:
            return True
        if later.reply.cached_tokens is not None:
            return earlier.reply.cached_tokens == later.reply.cached_tokens
        return earlier.first_run is not None and later.id == earlier.id + 1

    def _is_worth_a_control(self, exchange: Exchange) -> bool:
        seconds = (exchange.reply.prompt_tokens or 0) / (self.profile.prefill_rate or 100)
        cheap = seconds <= CONTROL_SECONDS or exchange.number % 16 == 0
        own = bool(exchange.request.code_word) or bool(exchange.reply.tokens)
        return bool(self.profile.cold_switch) and cheap and own and not exchange.first_run

    @staticmethod
    def _is_decoded_plainly(exchange: Exchange) -> bool:
        request = exchange.request
        forced = request.features or {"min_tokens", "ignore_eos"} & request.params.keys()
        return isinstance(request.prompt, str) and len(exchange.reply.tokens) > 4 and not forced

    def _recompute(self, kind: ComparisonKind, subject: Exchange) -> FollowUp:
        request = uncached(subject, self.profile)
        if "min_tokens" not in request.params and not (request.verbatim or request.features):
            request.max_tokens = min(
                request.max_tokens, CONTROL_TOKENS + self.profile.reasoning_tokens
            )
        control = yield from ask("uncached and alone", request)
        if not control.hit:
            if subject.first_run:
                self._compare(ComparisonKind.FIRST_RUN, control, subject.first_run)
            self._compare(kind, subject, control)

    def _prefill(self, subject: Exchange) -> FollowUp:
        # The other comparisons need this one's noise level, so the first reply is cut several
        # times.
        wanted = max(1, LEAST_COMPARISONS - self._cuts)
        cuts = [CUTS[(self._cuts + n) % len(CUTS)] for n in range(wanted)]
        self._cuts += wanted
        for count in dict.fromkeys(min(cut, len(subject.reply.tokens) - 2) for cut in cuts):
            rest = len(subject.reply.tokens) - count
            request = probes.continuation(self.profile, subject.request, subject.reply, count, rest)
            if request is None:
                continue
            request.cold = True
            control = yield from ask(f"prefilled to token {count}", request)
            if probes.is_continuation(subject.reply, control.reply, count):
                self._compare(ComparisonKind.DECODE, subject, control, count)

    def _repeat(self, subject: Exchange) -> FollowUp:
        """Measures how far isolated runs of a suspect's own prompt differ from each other."""
        request = replace(again(subject), cold=True)
        earlier = yield from ask("alone", request)
        for attempt in range(1, NOISE_REPEATS + 1):
            later = yield from ask(f"alone again, {attempt}", request)
            if self.profile.cold_switch or later.reply.cached_tokens == earlier.reply.cached_tokens:
                self._compare(ComparisonKind.LAST_RUN, later, earlier)
            earlier = later

    def _compare(
        self, kind: ComparisonKind, subject: Exchange, reference: Exchange, skip: int = 0
    ) -> None:
        if not subject.reply.tokens and not reference.reply.tokens:
            self._compare_texts(kind, subject, reference)
            return
        noise, positions = self.noise, compare(subject.reply, reference.reply, skip).positions
        noise.learn_scale(reference.reply)
        self._note_stated_precision()
        start = (subject.reply.prompt_tokens or subject.request.prompt_estimate) + skip
        cached = kind is ComparisonKind.DECODE and bool(reference.reply.cached_tokens)
        if (diff := noise.read(kind, subject.key, start, positions, not cached)) is None:
            return
        self.on_nearness(self, subject, kind, diff.peak)
        suspect = noise.may_stand_out(diff)
        stale = reference is subject.first_run and kind not in (
            ComparisonKind.LAST_RUN,
            ComparisonKind.FIRST_RUN,
        )
        fresh_control = stale and self.profile.cold_switch and not self.findings
        if suspect and fresh_control and noise.stands_out(diff):
            # The server may have changed since that first run, whatever was done to this one.
            steps = self._recompute(kind, subject)
            self.follow_ups.open(f"divergence/{kind}", subject, steps, Priority.SUSPECT)
            return
        if kind is ComparisonKind.DECODE:
            # If not even the next token ever agrees, the prefill was not of the same tokens.
            self._continuable |= positions[0].shift < 0.5
        if (
            self.profile.cold_switch
            or kind is not ComparisonKind.DECODE
            or reference.reply.cached_tokens == 0
        ):
            noise.with_other_kernels.add(kind)
        noise.add(diff)
        self._add_pair(Pair(subject, reference, diff, skip), suspect)

    def _add_pair(self, pair: Pair, suspect: bool) -> None:
        kind, diff = pair.diff.kind, pair.diff
        if kind not in self._worst or diff.peak >= self._worst[kind].diff.peak:
            self._worst[kind] = pair
        if suspect and kind in self._failed:
            if diff.peak > self.noise.limits(diff).peak:
                self._report_fault(pair)
        elif suspect:
            self._suspect_pairs[kind] = [*self._suspect_pairs[kind][1 - MAX_SUSPECTS :], pair]
        # This comparison may be the noise level that another kind was waiting for.
        calibrating = len(self.noise.diffs[kind]) < 12 or pair.subject.control is not None
        for each in ComparisonKind:
            if each not in self._failed and (each is kind or calibrating):
                self._decide(each, KL_COMPARISONS)

    def _note_stated_precision(self) -> None:
        stated, noise = self.info.server, self.noise
        dtypes = {stated.get("dtype"), stated.get("kv_cache_dtype")} - {None}
        by_default = named(self.profile.dialect).low_precision
        narrow = by_default or stated.get("quantization") or dtypes - {"float32", "float"}
        noise.low_precision |= bool(narrow)
        noise.float32 = bool(dtypes) and not narrow

    def _is_judged(self, kind: ComparisonKind) -> bool:
        lone = kind is not ComparisonKind.BATCHED or not self._crowded
        return (
            bool(self.noise.repeatable)
            and lone
            and (kind is not ComparisonKind.DECODE or self._continuable)
        )

    def _decide(self, kind: ComparisonKind, kl_comparisons: int) -> None:
        noise = self.noise
        pairs = [pair for pair in self._suspect_pairs[kind] if noise.may_stand_out(pair.diff)]
        self._suspect_pairs[kind] = pairs
        if pairs and self._is_judged(kind):
            if found := noise.failing(kind, [pair.diff for pair in pairs]):
                self._report_fault(max((p for p in pairs if p.diff in found), key=_peak))
                return
            self._measure_noise(pairs)
        if self._max_kl is not None and len(noise.diffs[kind]) >= kl_comparisons:
            self._apply_max_kl(kind, self._max_kl)

    def _measure_noise(self, suspects: list[Pair]) -> None:
        """Repeats the shortest suspect whose noise is unknown, since that is the cheapest."""
        noise, name = self.noise, "divergence/noise"
        for pair in sorted(suspects, key=lambda pair: pair.diff.length):
            if self.follow_ups.has(name):
                return
            diff, new = pair.diff, pair.subject.id not in self._repeated
            if new and not noise.has_noise_at_length(diff) and noise.stands_out(diff):
                self._repeated.add(pair.subject.id)
                self.follow_ups.open(
                    name, pair.subject, self._repeat(pair.subject), Priority.SUSPECT
                )

    def _apply_max_kl(self, kind: ComparisonKind, max_kl: float) -> None:
        diffs = self.noise.diffs[kind]
        kl = fmean(diff.kl for diff in diffs)
        if kl > max_kl and (kind is not ComparisonKind.DECODE or self._continuable):
            (how, against), worst = WORDS[kind], self._worst[kind]
            self._failed[kind] = words = (
                f"Replies {how} differ from {against} by a mean KL of {kl:.2g} over "
                f"{len(diffs)} comparisons, and --max-kl allows {max_kl:g}."
            )
            reply_diff = worst.reply_diff(worst.diff.peak / 2)
            self.report(worst.subject, words, f"{kind} over max-kl", reply_diff=reply_diff)

    def _report_fault(self, pair: Pair) -> None:
        noise, diff, kind = self.noise, pair.diff, pair.diff.kind
        how, against = WORDS[kind]
        # Follow-ups and the reproducer use this limit, so it keeps clear of the noise and the peak.
        limit = min(diff.peak / 2, max(noise.limits(diff).peak, diff.peak / 8))
        beyond = sum(other.peak > limit for other in noise.diffs[kind])
        words = (
            f"A reply {how} differs from {against}: logprobs moved by up to {diff.peak:.2g} "
            f"nats, where this server's noise at that length is {noise.level(diff).peak:.2g} "
            f"(mean KL {diff.kl:.2g}, top-5 agreement {diff.agreement:.0%}). {beyond} of "
            f"{len(noise.diffs[kind])} such comparisons stood out.{describe_difference(pair)}"
        )

        def shows(other: Exchange) -> bool:
            same = other.key == pair.subject.key
            reference, skip = (pair.reference, pair.skip) if same else (other.first_run, 0)
            return reference is not None and peak_shift(other.reply, reference.reply, skip) > limit

        self._failed.setdefault(kind, words)
        noise.faulty.add(kind)
        cause = comparison_kind(pair.subject) if kind is ComparisonKind.LAST_RUN else kind
        self.report(pair.subject, words, cause.value, shows, reply_diff=pair.reply_diff(limit))

    def _compare_texts(self, kind: ComparisonKind, subject: Exchange, reference: Exchange) -> None:
        texts = subject.reply.output, reference.reply.output
        if counts := self._texts.add(kind, subject.key, *texts):
            how, against = WORDS[kind]
            words = (
                f"{counts[0]} of the last {counts[1]} replies {how} differ from {against} from the "
                f"first word, though the server repeats itself otherwise: {quoted(texts[0])} "
                f"against {quoted(texts[1])}."
            )

            def shows(other: Exchange) -> bool:
                first = reference if other.key == subject.key else other.first_run
                return bool(
                    first and first_difference(other.reply.output, first.reply.output) is not None
                )

            self._failed.setdefault(kind, words)
            reply_diff = side_by_side(subject, reference, WORDS[kind])
            self.report(subject, words, kind.value, shows, reply_diff=reply_diff)

    def finish(self) -> None:
        for kind in ComparisonKind:
            if kind not in self._failed:
                self._decide(kind, 1)

    def results(self) -> list[Result]:
        return [
            self._result(kind)
            for kind in reversed(ComparisonKind)
            if kind is not ComparisonKind.LAST_RUN
        ]

    def _result(self, kind: ComparisonKind) -> Result:
        kinds = (kind, ComparisonKind.LAST_RUN) if kind is ComparisonKind.FIRST_RUN else (kind,)
        diffs = [diff for each in kinds for diff in self.noise.diffs[each]]
        name, figures, measured = f"divergence/{kind}", {}, ""
        if diffs:
            worst = max(diffs, key=lambda diff: diff.peak)
            figures = {
                "comparisons": len(diffs),
                "positions": sum(diff.positions for diff in diffs),
                "kl": fmean(diff.kl for diff in diffs),
                "top5_agreement": fmean(diff.agreement for diff in diffs),
                "peak_shift": worst.peak,
                "allowed_shift": self.noise.allowed_peak(worst),
            }
            measured = (
                f"mean KL {figures['kl']:.2g} and top-5 agreement {figures['top5_agreement']:.0%} "
                f"in {len(diffs)} comparisons, at {figures['positions']:,} tokens"
            )
        if failed := [self._failed[each] for each in kinds if each in self._failed]:
            return Result(name, Verdict.FAIL, failed[0], figures)
        doubt = self._reason_if_unknown(kind, len(diffs))
        if not diffs and (agreeing := self._texts.agreeing(kinds)):
            return Result(name, Verdict.PASS, f"the same text for {agreeing} prompts")
        if doubt:
            return Result(
                name, Verdict.UNKNOWN, f"{doubt} ({measured})" if diffs else doubt, figures
            )
        return Result(name, Verdict.PASS, measured, figures)

    def _reason_if_unknown(self, kind: ComparisonKind, count: int) -> str | None:
        hit = kind in (ComparisonKind.PROMPT_HIT, ComparisonKind.GENERATED_HIT)
        if hit and not count and not self.profile.cache_block:
            return "no cache hit was proven"
        if not (self.profile.logprobs or self.profile.raw_logprobs):
            return "the server gives no logprobs"
        if self._tokens_with_logprobs < LEAST_COVERAGE * self._tokens:
            return (
                f"only {self._tokens_with_logprobs:,} of {self._tokens:,} tokens came with logprobs"
            )
        if self.noise.repeatable is False:
            return "the server does not repeat itself, even alone"
        if kind is ComparisonKind.BATCHED and self._crowded:
            return CROWDED
        if count < LEAST_COMPARISONS or not self._is_judged(kind):
            return UNTRIED[kind]
        if beyond := sum(self.noise.stands_out(pair.diff) for pair in self._suspect_pairs[kind]):
            return f"{beyond} stood out from the noise, too few to tell a fault from its tail"
        return None

    @classmethod
    def result_names(cls) -> list[str]:
        return [
            f"divergence/{kind}" for kind in ComparisonKind if kind is not ComparisonKind.LAST_RUN
        ]

    @classmethod
    def reproduction(cls, fault: RecordedFault) -> Reproduction | None:
        own = fault.cause.removesuffix(" over max-kl") in list(ComparisonKind)
        return divergence_reproduction.reproduction(fault) if own else None


def _peak(pair: Pair) -> float:
    return pair.diff.peak

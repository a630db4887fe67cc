"""`empty`, `degenerate` and `wrong_answer`: a bad reply, where the model can give a good one."""

from collections.abc import Iterator

from msgspec.structs import replace

from analysis import garbage
from analysis.checks.base import Check, Verdict, quoted
from analysis.exchanges import Exchange
from analysis.inquiry import Inquiry, Steps, Urgency, ask, uncached
from analysis.record import RunInfo
from analysis.suspicion import Ledger, Weight, weigh
from workloads import probes
from workloads.types import CANARY, Request

WEAK_MODEL = 4  # Errors of its own, after which only a sample of suspects gets a control.
SAMPLE = 8
ALONE = "uncached and alone"


class BadReply(Check):
    """A suspect is held against the same request uncached and alone, and against its first run."""

    untested: str  # Why nothing is known, if no reply was good.

    def __init__(self, info: RunInfo) -> None:
        super().__init__(info)
        self._ledger = Ledger()
        self._judged = self._good = self._suspects = 0

    def applies(self, exchange: Exchange) -> bool:
        return True

    def symptom(self, exchange: Exchange) -> str | None:
        """What is wrong with the reply, in words."""
        raise NotImplementedError

    def signature(self, exchange: Exchange) -> str:
        raise NotImplementedError

    def is_unnatural(self, exchange: Exchange) -> bool:
        """Whether no working model would reply so."""
        return False

    def shows(self, exchange: Exchange) -> bool:
        return exchange.completed and self.applies(exchange) and bool(self.symptom(exchange))

    def _is_good(self, exchange: Exchange) -> bool:
        return self.applies(exchange) and not self.symptom(exchange)

    def review(self, exchange: Exchange) -> None:
        if not (exchange.is_subject and self.applies(exchange)):
            return
        self._judged += 1
        if not self.symptom(exchange):
            self._good += 1
            return
        first = exchange.first
        if first and self._vouches(first, exchange):
            weight = self._weight(exchange, first)
            if exchange.request.tag == CANARY and weight.value:
                # Damage to the whole server spoils every control, and so looks like a weak model.
                weight = Weight(max(weight.value, 0.5), firm=True)
            self._add(exchange, first, weight, "for the first time")
        elif first and self.shows(first):
            return  # Judged then.
        elif self._good:
            self._suspects += 1
            weak = self._ledger.own_errors(exchange) >= WEAK_MODEL
            if self.is_unnatural(exchange) or not weak or self._suspects % SAMPLE == 0:
                urgency = (
                    Urgency.ROUTINE if weak and not self.is_unnatural(exchange) else Urgency.SUSPECT
                )
                self.docket.open(self.name, exchange, self._inquire(exchange), urgency)
        else:
            self._ledger.excuse(exchange)

    def _vouches(self, first: Exchange, subject: Exchange) -> bool:
        """A shorter run might only have stopped before the trouble."""
        long_enough = first.request.max_tokens >= subject.request.max_tokens
        return long_enough and self._is_good(first)

    def _weight(self, subject: Exchange, control: Exchange) -> Weight:
        if self.is_unnatural(subject):
            return Weight(1 if not self._ledger.excused else 0.5, firm=True)
        if subject.key != control.key:  # Another first word is another prompt.
            return Weight(0.25 if subject.request.greedy else 0.15)
        return weigh(subject, control)

    def _control(self, subject: Exchange, attempt: int = 0) -> Request:
        request, profile = uncached(subject, self.profile, attempt), self.profile
        alternatives = profile.logprobs if request.messages else profile.raw_logprobs
        if request.verbatim or not alternatives:
            return request
        # llama.cpp refuses logprobs in a stream with tools.
        return replace(request, logprobs=alternatives, stream=request.stream and not request.tools)

    def _inquire(self, subject: Exchange) -> Inquiry:
        control = yield from ask(ALONE, self._control(subject))
        if self._is_good(control):
            weight = self._weight(subject, control)
            if weight.value and not weight.firm:
                second = yield from ask(f"{ALONE}, again", self._control(subject, 1))
                if not self._is_good(second):
                    self._ledger.excuse(subject)
                    return
            self._add(subject, control, weight, ALONE)
        elif not self.shows(control):
            return
        elif self._ledger.own_errors(subject) < 2 and (
            other := (yield from self._at_other_lengths(subject))
        ):
            length = f"with a word more than its {subject.reply.prompt_tokens:,} tokens"
            weight = Weight(1 if self.is_unnatural(subject) else 0.5, self.is_unnatural(subject))
            self._add(subject, other, weight, length)
        elif self.is_unnatural(subject) and self._ledger.own_errors(subject) < WEAK_MODEL:
            self._add(subject, None, Weight(0.5, firm=True), "")
        else:
            self._ledger.excuse(subject)

    def _at_other_lengths(self, subject: Exchange) -> Steps[Exchange | None]:
        """A fault of one prompt length repeats uncached. But a model heeds words, not their count."""
        good, length = None, subject.reply.prompt_tokens
        for number, (request, same_length) in enumerate(self._variants(subject), 1):
            other = yield from ask(f"reworded, {number}", request)
            if not length or (other.reply.prompt_tokens == length) != same_length:
                return None
            if not (self.shows(other) if same_length else self._is_good(other)):
                return None
            good = other
        return good

    def _variants(self, subject: Exchange) -> Iterator[tuple[Request, bool]]:
        request = (
            replace(self._control(subject), cold=True)
            if self.profile.cold_switch
            else subject.request
        )
        before, found, after = (probes.text_of(request) or "").partition(" the ")
        seconds = request.prompt_estimate / (self.profile.prefill_rate or 100)
        if found and seconds < 2:
            for words in (" the the ", " our ", " its ", " any ", " the and the ", " our our "):
                yield probes.with_text(request, before + words + after), len(words) == len(found)

    def _add(self, subject: Exchange, control: Exchange | None, weight: Weight, how: str) -> None:
        if not self._ledger.convicts(subject, weight):
            return
        cached, company = subject.reply.cached_tokens, subject.company
        conditions = [f"{cached:,} tokens cached"] if subject.hit else []
        conditions += [f"{company} requests at once"] if company > 1 else []
        aside = f" ({', '.join(conditions)})" if conditions else ""
        words = f"{self.symptom(subject)}{aside}."
        if control:
            words += f" Sent {how}, it gets {quoted(control.reply.said)}."
        self.report(subject, words, self.signature(subject), self.shows)

    def otherwise(self) -> tuple[Verdict, str]:
        if not self._good:
            return Verdict.UNKNOWN, self.untested
        doubtful = self._ledger.open_cases + self.docket.pending(Urgency.SUSPECT)
        if doubtful and not self._ledger.excused:
            return Verdict.UNKNOWN, f"{doubtful} bad replies are too few to blame the server for"
        bad = self._judged - self._good
        own = (
            f"; {bad:,} more were bad, and nothing points from the model to the server"
            if bad
            else ""
        )
        return Verdict.PASS, f"{self._good:,} replies were good{own}"


class Empty(BadReply):
    name = "empty"
    untested = "no reply had any text"

    def applies(self, exchange: Exchange) -> bool:
        request, reply = exchange.request, exchange.reply
        if 0 < request.max_tokens < 4 or "stop" in request.params or reply.reasoning_tokens:
            return False
        # A tool call or hidden reasoning that is cut short leaves nothing to show.
        held = request.tools or self.profile.reasons_first
        return not (held and reply.finish_reason == "length" and not reply.said)

    def symptom(self, exchange: Exchange) -> str | None:
        reply = exchange.reply
        if reply.said.strip() or (reply.said and reply.finish_reason == "length"):
            return None
        counted = f", though {reply.generated} tokens were counted" * (reply.generated > 2)
        return f"A reply was empty{counted}"

    def signature(self, exchange: Exchange) -> str:
        return "tokens without text" if exchange.reply.generated > 2 else "no tokens"

    def is_unnatural(self, exchange: Exchange) -> bool:
        reply = exchange.reply
        return reply.generated >= 16 and not reply.said and not self.profile.reasons_first


class Degenerate(BadReply):
    name = "degenerate"
    untested = "no reply was free of loops"

    def applies(self, exchange: Exchange) -> bool:
        return bool(exchange.reply.said)

    def symptom(self, exchange: Exchange) -> str | None:
        request, reply = exchange.request, exchange.reply
        if (found := garbage.find(reply)) is None:
            return None
        # Any model rambles when it may not stop.
        if not found.unnatural and {"min_tokens", "ignore_eos"} & request.params.keys():
            return None
        return f"A reply {found.words}: {quoted(reply.said, max(0, found.start - 40))}"

    def signature(self, exchange: Exchange) -> str:
        found = garbage.find(exchange.reply)
        return found.shape if found else ""

    def is_unnatural(self, exchange: Exchange) -> bool:
        found = garbage.find(exchange.reply)
        if found is None or not found.unnatural:
            return False
        asked = str((exchange.request.messages, exchange.request.prompt))
        return not found.unit or found.unit * 3 not in asked


class WrongAnswer(BadReply):
    name = "wrong_answer"
    untested = "the model never recalled a code word, so a wrong answer proves nothing"

    def applies(self, exchange: Exchange) -> bool:
        request, reply = exchange.request, exchange.reply
        asked = bool(request.expect) and request.expect == request.code_word
        if not asked or not (answer := probes.answer_of(reply)):
            return False
        # After long reasoning, the budget may end inside the answer.
        cut = reply.finish_reason == "length" and (reply.reasoned or answer != reply.text.strip())
        return not cut or _recalls(exchange)

    def symptom(self, exchange: Exchange) -> str | None:
        if _recalls(exchange):
            return None
        answer = quoted(probes.answer_of(exchange.reply))
        return f"Asked for the code word {exchange.request.expect}, a reply says {answer}"

    def signature(self, exchange: Exchange) -> str:
        return "code word"


def _recalls(exchange: Exchange) -> bool:
    """Whatever the model does to its case and its hyphens."""
    expected, said = (
        "".join(filter(str.isalnum, text)).lower()
        for text in (exchange.request.expect, probes.answer_of(exchange.reply))
    )
    return expected in said

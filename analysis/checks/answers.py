"""`empty`, `degenerate` and `wrong_answer`: a bad reply, where the model can give a good one."""

import dataclasses
import re
from functools import partial

from repro.analysis.checks.bad_reply import BY_CONTROLS, BadReply, bad_reply_reproduction
from repro.analysis.checks.base import FaultKind, Verdict
from repro.analysis.checks.reproduction import RecordedFault, Reproduction, UncheckableError
from repro.analysis.oracles import garbage, length_threshold
from repro.analysis.oracles.comparison import quoted
from repro.analysis.oracles.evidence_score import Weight
from repro.analysis.oracles.follow_up import FollowUp, Priority
from repro.analysis.oracles.garbage import repetition_in, texts_in
from repro.analysis.thresholds import EDGE_TEXTS, LEAST_TOKENS
from repro.core.exchange import Exchange
from repro.core.record import RunInfo
from repro.core.reply import Reply
from repro.core.request import Json
from repro.workloads.kit import probes
from repro.workloads.kit.probes import answer_of
from repro.workloads.text.codewords import CODE_WORD

# Finding the length at which replies turn empty takes about thirty prompts. It is not tried if one
# takes longer than this to prefill.
EDGE_PREFILL_SECONDS = 30
SEARCHES = 4  # That length is sought at most this often on one boot.
# These fields keep a reply from ending at once.
FORCING = frozenset({"min_tokens", "ignore_eos", "response_format", "tool_choice"})


def can_show_text(exchange: Exchange, reasons_first: bool) -> bool:
    request, reply = exchange.request, exchange.reply
    if 0 < request.max_tokens < LEAST_TOKENS or "stop" in request.params or reply.reasoning_tokens:
        return False
    # A tool call or hidden reasoning that is cut short leaves nothing to show.
    held = request.tools or reasons_first
    return not (held and reply.finish_reason == "length" and not reply.output)


def is_empty(_: object, reply: Reply) -> bool:
    """White space that was cut off by `max_tokens` may have been the start of a reply."""
    return not (reply.output.strip() or (reply.output and reply.finish_reason == "length"))


class Empty(BadReply):
    """A reply has no text, reasoning or tool call, where the model can give one.

    Eight empty replies to prompts longer than any with a good reply start a bisection for that
    length. It is a fault if {EDGE_TEXTS} texts all turn empty within 16 tokens of it, since a model
    that merely weakens with length has no such edge.
    """

    name = "empty"
    kind = FaultKind(
        "empty",
        rank=60,
        happened="The server gave an empty reply",
        grounds=BY_CONTROLS,
        noun="empty reply",
    )
    untested = "no reply had any text"

    def __init__(self, info: RunInfo) -> None:
        super().__init__(info)
        self._lengths = length_threshold.LengthTracker()

    def boot(self) -> None:
        self._searches = 0

    def _consider(self, exchange: Exchange, bad: bool) -> None:
        super()._consider(exchange, bad)
        lengths, name = self._lengths, f"{self.name}: cliff"
        if bad and self._may_not_fit(exchange):
            return
        if bad or FORCING.isdisjoint(exchange.request.params):
            lengths.note(exchange, bad)
        if bad and lengths.is_suspect and self._searches < SEARCHES:
            quick = lengths.shortest_bad / (self.profile.prefill_rate or 100) < EDGE_PREFILL_SECONDS
            if quick and not self.follow_ups.has(name):
                self._searches += 1
                steps = self._seek_edge(lengths.shortest_bad)
                self.follow_ups.open(name, exchange, steps, Priority.SUSPECT)

    def _may_not_fit(self, exchange: Exchange) -> bool:
        """Some servers give an empty reply when a prompt fills their context."""
        reply, limit = exchange.reply, self.profile.context_limit
        room = (
            limit and 0 < length_threshold.length_of(exchange) < limit - exchange.request.max_tokens
        )
        return reply.finish_reason == "length" and reply.generated <= 2 and not room

    def _seek_edge(self, shortest_bad: int) -> FollowUp:
        edge = yield from length_threshold.find_edge(
            self.profile, shortest_bad, self._is_good, self.shows
        )
        self._lengths.settled_at = shortest_bad
        if edge:
            good, bad = edge
            self._suspects[self.signature(bad)].update(self._lengths.times)
            how = (
                f"with a word less than its {bad.reply.prompt_tokens:,} tokens, the length at "
                f"which {EDGE_TEXTS} different texts all turn empty"
            )
            self._add(bad, good, Weight(1, firm=True), how)

    def otherwise(self) -> tuple[Verdict, str]:
        if not self._lengths.is_suspect:
            return super().otherwise()
        return Verdict.UNKNOWN, (
            f"every reply to a prompt of over {self._lengths.longest_good:,} tokens was empty, and "
            "it is not settled whether that is the model's doing"
        )

    def applies(self, exchange: Exchange) -> bool:
        return can_show_text(exchange, self.profile.reasons_first)

    def symptom(self, exchange: Exchange) -> str | None:
        reply = exchange.reply
        if not is_empty(exchange.request, reply):
            return None
        counted = f", though {reply.generated} tokens were counted" * (reply.generated > 2)
        return f"A reply was empty{counted}"

    def signature(self, exchange: Exchange) -> str:
        return "tokens without text" if exchange.reply.generated > 2 else "no tokens"

    def is_unnatural(self, exchange: Exchange) -> bool:
        reply = exchange.reply
        return reply.generated >= 16 and not reply.output and not self.profile.reasons_first

    @classmethod
    def reproduction(cls, fault: RecordedFault) -> Reproduction:
        applies = partial(can_show_text, reasons_first=fault.profile.reasons_first)
        found = bad_reply_reproduction(
            fault, "A reply is empty.", is_empty, applies, may_be_a_tie=False
        )
        return dataclasses.replace(found, least_tokens=LEAST_TOKENS)


def repeats(_: object, reply: Reply, unit: str = "") -> bool:
    """Whether the reply repeats itself. With a `unit`, only a run of that unit counts."""
    found = filter(None, map(repetition_in, texts_in(reply)))
    return any(not unit or each[1].strip() in 2 * unit for each in found)


class Degenerate(BadReply):
    """A reply ends in a repeated character or a loop, where the model can give a good one.

    So does one that mixes {MIXED_SCRIPTS} writing systems, or has logprobs that are not numbers.
    Text, reasoning and tool arguments all count.
    """

    name = "degenerate"
    kind = FaultKind(
        "degenerate",
        rank=70,
        happened="The server gave degenerate text",
        grounds=BY_CONTROLS,
        noun="degenerate reply",
    )
    untested = "no reply was free of loops"

    def applies(self, exchange: Exchange) -> bool:
        return bool(exchange.reply.output)

    def symptom(self, exchange: Exchange) -> str | None:
        request, reply = exchange.request, exchange.reply
        if (found := garbage.find(reply)) is None:
            return None
        # Any model rambles when it may not stop.
        if not found.unnatural and {"min_tokens", "ignore_eos"} & request.params.keys():
            return None
        return f"A reply {found.words}: {quoted(reply.output, max(0, found.start - 40))}"

    def signature(self, exchange: Exchange) -> str:
        found = garbage.find(exchange.reply)
        return found.shape if found else ""

    @staticmethod
    def is_unnatural(exchange: Exchange) -> bool:
        found = garbage.find(exchange.reply)
        if found is None or not found.unnatural:
            return False
        if found.unit.strip() in ("/", "?", "@") and not exchange.request.code_word:
            return False  # It may be a banner in code. Our own prompts never ask for one.
        asked = str((exchange.request.messages, exchange.request.prompt))
        return not found.unit or found.unit * 3 not in asked

    @classmethod
    def reproduction(cls, fault: RecordedFault) -> Reproduction:
        found, unnatural = garbage.find(fault.subject.reply), cls.is_unnatural(fault.subject)
        if found is None or found.shape not in ("run", "loop"):
            raise UncheckableError("a short script cannot tell this kind of garbage from text")
        is_bad = partial(repeats, unit=found.unit if unnatural else "")
        return bad_reply_reproduction(
            fault, "A reply is garbage.", is_bad, lambda _: True, unnatural
        )


def recalls(reply: Reply, word: str) -> bool:
    """The model may change the word's case and its hyphens."""
    wanted, answer = (re.sub("[^A-Za-z0-9]", "", text).lower() for text in (word, answer_of(reply)))
    return wanted in answer


def lacks_code_word(request: Json, reply: Reply) -> bool:
    planted = CODE_WORD.search(str(request))
    return not (planted and recalls(reply, planted[0]))


class WrongAnswer(BadReply):
    """A reply lacks the code word that it was asked for, which the model recalls when uncached."""

    name = "wrong_answer"
    kind = FaultKind(
        "wrong_answer",
        rank=100,
        happened="The server gave a wrong answer",
        grounds=BY_CONTROLS,
    )
    untested = "the model never recalled a code word, so a wrong answer proves nothing"

    def applies(self, exchange: Exchange) -> bool:
        request, reply = exchange.request, exchange.reply
        asked = bool(request.expect) and request.expect == request.code_word
        if not asked or not (answer := probes.answer_of(reply)):
            return False
        # After long reasoning, the budget may end inside the answer.
        cut = reply.finish_reason == "length" and (reply.reasoned or answer != reply.text.strip())
        return not cut or recalls(exchange.reply, exchange.request.expect)

    def is_bad(self, exchange: Exchange) -> bool:
        return not recalls(exchange.reply, exchange.request.expect)

    def symptom(self, exchange: Exchange) -> str | None:
        if recalls(exchange.reply, exchange.request.expect):
            return None
        answer = quoted(probes.answer_of(exchange.reply))
        return f"Asked for the code word {exchange.request.expect}, a reply says {answer}"

    def signature(self, exchange: Exchange) -> str:
        return "code word"

    def is_the_models_own(self, exchange: Exchange) -> bool:
        """If the model fails to recall the word when uncached and alone, that is its own error."""
        fresh = exchange.request.cold and self.profile.cold_switch
        counted = exchange.reply.cached_tokens is not None
        return exchange.alone and not exchange.hit and bool(fresh or counted or not exchange.parent)

    @classmethod
    def reproduction(cls, fault: RecordedFault) -> Reproduction:
        def asks(exchange: Exchange) -> bool:
            return exchange.request.expect == exchange.request.code_word != ""

        description = "A reply loses a code word that the model can recall."
        return bad_reply_reproduction(fault, description, lacks_code_word, asks)

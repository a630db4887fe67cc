"""`error` and `protocol`: a valid request failed, or its reply broke the rules of the API."""

import re
from abc import abstractmethod

from analysis.checks.base import Check, Finding, Verdict, generalise
from analysis.record import Ended, Item, RunInfo, Started
from monitors.types import Event
from workloads.client import LENGTH_FIELDS
from workloads.dialects import DIALECTS
from workloads.preflight import PROBE
from workloads.types import Outcome, Reply, Request

ABORTS = ("abort", "error", "aborted", "cancelled")
OVERRUN = 8  # Tokens past `max_tokens` that a last draft or an unfinished character explains.
_REPEATING = re.compile(r"(.{1,40}?)\1{20,}.{0,40}$", re.S)
EXPLANATIONS = {
    "Context size has been exceeded": (
        "llama.cpp's slots share one pool (-kvu, the default without -np), so requests that each "
        "fit can fail together."
    ),
    "Failed to parse input": "llama.cpp answers so when the model writes bytes that are not UTF-8.",
}


class ReplyCheck(Check):
    """Holds each reply against its request."""

    def __init__(self, info: RunInfo) -> None:
        super().__init__(info)
        self._open: dict[int, Request] = {}
        self.judged = 0

    @abstractmethod
    def judge(self, request: Request, reply: Reply) -> tuple[str, str] | None:
        """What is wrong, in words and as a signature."""

    def feed(self, item: Item) -> None:
        if isinstance(item, Started):
            self._open[item.id] = item.request
        elif isinstance(item, Ended) and (request := self._open.pop(item.id, None)):
            if request.tag == PROBE and not item.reply.chunk_ms:
                return  # However it says so, a server may lack a feature.
            self.judged += item.reply.outcome is Outcome.COMPLETED
            if wrong := self.judge(request, item.reply):
                summary, signature = wrong
                self.findings.append(
                    Finding(
                        kind=self.name,
                        t=item.t,
                        summary=summary,
                        signature=signature,
                        request=item.id,
                    )
                )

    def otherwise(self) -> tuple[Verdict, str]:
        if not self.judged:
            return Verdict.UNKNOWN, "no request was completed"
        return Verdict.PASS, f"none in {self.judged:,} replies"


class Errors(ReplyCheck):
    name = "error"

    def judge(self, request: Request, reply: Reply) -> tuple[str, str] | None:
        if reply.outcome is Outcome.ERROR:
            said = reply.error or ""
            where = "inside its stream" if reply.status == 200 else f"with HTTP {reply.status}"
            why = "".join(f" ({words})" for key, words in EXPLANATIONS.items() if key in said)
            return f"A valid request failed {where}: {said[:300]}{why}", generalise(said)
        if reply.outcome is Outcome.BROKEN and reply.status != 200:
            return f"A request got no answer: {reply.error}", "connection dropped"
        if reply.finish_reason in ABORTS:
            words = f"The server gave up on a request, with finish reason `{reply.finish_reason}`."
            return words, f"finish reason {reply.finish_reason}"
        return None


class Protocol(ReplyCheck):
    name = "protocol"
    HABIT = 3  # Replies that must have had an end marker before its absence is a fault.

    def __init__(self, info: RunInfo) -> None:
        super().__init__(info)
        self._dialect = DIALECTS["openai"]
        self._with_reason = self._with_done = 0
        extra = info.options.get("extra_body") or {}
        self._own_limit = not {*LENGTH_FIELDS, "n"} & set(extra)

    def feed(self, item: Item) -> None:
        if isinstance(item, Event) and item.kind == "profile":
            self._dialect = DIALECTS.get(item.data.get("dialect", ""), self._dialect)
        super().feed(item)

    def judge(self, request: Request, reply: Reply) -> tuple[str, str] | None:
        if reply.malformed and reply.outcome is not Outcome.ERROR:
            return f"A reply held {reply.malformed}", generalise(
                re.split("[:(]", reply.malformed)[0]
            )
        if reply.outcome is Outcome.BROKEN and reply.status == 200:
            return f"A stream broke off after {reply.generated} tokens: {reply.error}", "stream cut"
        tokens, allowed = reply.completion_tokens or 0, request.max_tokens
        if self._own_limit and not reply.reasoned and tokens > allowed + OVERRUN:
            return f"A reply had {tokens} tokens; {allowed} were allowed.", "past max_tokens"
        if reply.outcome is not Outcome.COMPLETED or reply.finish_reason in ABORTS:
            return None
        return self._judge_ending(reply)

    def _judge_ending(self, reply: Reply) -> tuple[str, str] | None:
        """One end marker is enough from a server that never sends the other."""
        self._with_reason += bool(reply.finish_reason)
        self._with_done += reply.done_marker
        if not reply.finish_reason and not reply.done_marker:
            said = (reply.text or reply.reasoning)[-2000:]
            if self._dialect.cuts_off_repeats and (not said.strip() or _REPEATING.search(said)):
                return None
            return (
                f"A stream ended after {reply.generated} tokens with no end marker.",
                "stream cut",
            )
        if not reply.finish_reason and self._with_reason >= self.HABIT:
            return "A reply had no finish reason, unlike the ones before it.", "no finish reason"
        if not reply.done_marker and self._with_done >= self.HABIT:
            return "A stream ended without `[DONE]`, unlike the ones before it.", "no [DONE]"
        return None

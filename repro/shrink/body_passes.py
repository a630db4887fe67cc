"""Passes over the bodies: turns, tools, fields, token budgets and text.

Each edit is made in every request that has the part, so that requests go on sharing their prefixes.
"""

import re
from collections.abc import Callable
from functools import partial
from itertools import cycle

from msgspec.structs import replace

from repro.analysis.privacy import mask
from repro.core.request import LENGTH_FIELDS, LIMIT_FIELDS, Json, reply_limit
from repro.core.trace import Operation, Trace, key_of
from repro.shrink import texts
from repro.shrink.problem import Problem, ddmin, is_timed, least
from repro.shrink.texts import Segment

ESSENTIAL = ("messages", "prompt", "input", "tools", "temperature", *LENGTH_FIELDS)
# Each of these fields is only valid beside another.
DEPENDS = {
    "stream_options": "stream",
    "top_logprobs": "logprobs",
    "tool_choice": "tools",
    "parallel_tool_calls": "tools",
}
TOKENS_TO_OVERLAP = 16  # A shorter reply may end before another begins, or before a cancel.
SHORT = 24  # A text of fewer characters than this is not worth an attempt.
PARTS = 8  # A text that is short enough to read is cut into at most this many parts.
FILLER_WITHIN = 0.005
HISTORY_TOKENS = 500


def _valid(body: Json) -> Json:
    body = {name: value for name, value in body.items() if value != [] or name != "tools"}
    return {k: v for k, v in body.items() if k not in DEPENDS or body.get(DEPENDS[k])}


def _turns(body: Json) -> list[list[Json]]:
    """Groups the messages that can only be removed together: a reply, and what answers it."""
    turns: list[list[Json]] = []
    for message in body.get("messages", ()):
        answers = turns and turns[-1][-1].get("role") in ("assistant", "tool")
        if answers and (message.get("role") == "tool" or turns[-1][-1]["role"] == "assistant"):
            turns[-1].append(message)
        else:
            turns.append([message])
    return turns


def _with_turns(kept: set[bytes], body: Json) -> Json:
    turns = _turns(body)
    messages = [message for turn in turns if key_of(turn) in kept for message in turn]
    if all(message.get("role") == "system" for message in messages):
        messages += turns[-1] if turns and turns[-1] != messages[-len(turns[-1]) :] else []
    spoken = [at for at, message in enumerate(messages) if message.get("role") != "system"]
    if spoken and messages[spoken[0]].get("role") == "assistant":  # A user speaks first.
        if messages[-1].get("role") == "user" and len(spoken) == 2:
            del messages[spoken[0]]
        else:
            messages.insert(spoken[0], {"role": "user", "content": "Hi"})
    return body | {"messages": messages} if turns else body


def fewer_turns(problem: Problem) -> None:
    trace = problem.trace
    turns = {key_of(turn): None for body in trace.bodies for turn in _turns(body)}
    if not problem.goal.reproduction.keeps_text and any(
        len(body.get("messages", ())) > 1 for body in trace.bodies
    ):
        ddmin(
            [*turns], lambda kept: problem.accepts(trace.with_bodies(partial(_with_turns, {*kept})))
        )


def fewer_tools(problem: Problem) -> None:
    trace = problem.trace

    def with_tools(kept: list[bytes], body: Json) -> Json:
        return _valid(body | {"tools": [t for t in body.get("tools", ()) if key_of(t) in kept]})

    tools = {key_of(tool): None for body in trace.bodies for tool in body.get("tools", ())}
    if not problem.goal.reproduction.keeps_text:
        ddmin([*tools], lambda kept: problem.accepts(trace.with_bodies(partial(with_tools, kept))))


def fewer_fields(problem: Problem) -> None:
    trace, needs = problem.trace, problem.goal.reproduction.needs
    if problem.goal.reproduction.keeps_text:
        return

    any_watched = any(operation.notes.watched for operation in trace.operations)

    def spare(operation: Operation) -> list[str]:
        needed = {*ESSENTIAL, *(needs if operation.notes.watched or not any_watched else ())}
        needed |= {"stream"} if operation.disconnect and operation.disconnect.chunks else set()
        # A reply that is sampled stays the same only with its seed.
        needed = needed | {"seed"} if operation.body.get("temperature") != 0 else needed - {"seed"}
        return [name for name in operation.body if name not in needed]

    # A body that is sent twice stays one body.
    spares: dict[bytes, set[str]] = {}
    for operation in trace.operations:
        spares[key_of(operation.body)] = spares.get(key_of(operation.body), {*operation.body}) & {
            *spare(operation)
        }

    def with_fields(kept: list[str], body: Json) -> Json:
        dropped = spares[key_of(body)] - {*kept}
        return _valid({name: value for name, value in body.items() if name not in dropped})

    names = sorted({name for each in spares.values() for name in each})
    finest = len(names) if problem.looping else 1
    ddmin(
        names, lambda kept: problem.accepts(trace.with_bodies(partial(with_fields, kept))), finest
    )
    if not problem.looping:
        problem.accepts(problem.trace.edited(lambda operation: replace(operation, cold=False)))


def fewer_tokens(problem: Problem) -> None:
    """Lowers `max_tokens` in powers of two, which leaves a margin.

    A case that loops is left alone, since shorter replies would only mean more rounds.
    """
    floor = problem.goal.reproduction.least_tokens
    floor = TOKENS_TO_OVERLAP if is_timed(problem.trace) else floor

    def lower(wanted: Callable[[Json], bool]) -> None:
        trace = problem.trace

        def capped(bits: int, body: Json) -> Json:
            limits = {
                k: min(body[k], 1 << bits) for k in LIMIT_FIELDS if isinstance(body.get(k), int)
            }
            return body | limits if wanted(body) else body

        top = max(reply_limit(body) for body in trace.bodies if wanted(body))
        least(
            floor.bit_length() - 2,
            (top - 1).bit_length(),
            lambda bits: problem.accepts(trace.with_bodies(partial(capped, bits))),
        )

    # A reply that is cut short may be bad on a healthy server too, and only a control would tell.
    uncontrolled = problem.goal.reproduction.keeps_text or problem.goal.reproduction.keeps_length
    if not (problem.looping or uncontrolled):
        lower(lambda _: True)
        for body in problem.trace.bodies if len(problem.trace.bodies) > 1 else ():
            if body in problem.trace.bodies:
                lower(body.__eq__)


def without_private_details(trace: Trace) -> Trace:
    return trace.with_bodies(lambda body: texts.rewritten(body, lambda text: mask(text, ())))


def only_length(problem: Problem) -> None:
    """Replaces the history and the tools with one message of filler, in a single attempt."""
    trace, ratio = problem.trace, problem.goal.tokens_per_char
    words = dict(zip(map(key_of, trace.bodies), cycle(texts.FILLERS), strict=False))

    def filled(room: float, body: Json) -> Json:
        parts = len(body.get("messages", ())) + len(body.get("tools", ()))
        if parts < 2 or (tokens := texts.prompt_tokens(body, ratio)) < HISTORY_TOKENS:
            return body
        message = {"role": "user", "content": words[key_of(body)] * round(room * tokens)}
        return _valid(body | {"messages": [message], "tools": []})

    if not problem.goal.reproduction.keeps_text:
        any(problem.accepts(trace.with_bodies(partial(filled, room))) for room in (1.03, 1.4))


def greedy(trace: Trace) -> Trace:
    return trace.with_bodies(lambda body: body | {"temperature": 0})


def no_sampling(problem: Problem) -> None:
    if not (problem.goal.reproduction.keeps_text or problem.goal.reproduction.keeps_sampling):
        problem.accepts(greedy(problem.trace))


def text_for_ids(problem: Problem) -> None:
    """Replaces token ids with text, since they mean something else to another model."""

    def as_text(body: Json) -> Json:
        if not isinstance(prompt := body.get("prompt"), list):
            return body
        parts = (part if isinstance(part, str) else texts.FILLERS[0] for part in prompt)
        return body | {"prompt": "".join(parts)}

    if not problem.goal.reproduction.keeps_text:
        problem.accepts(problem.trace.with_bodies(as_text))


def less_text(problem: Problem) -> None:
    if problem.goal.reproduction.keeps_text:
        return
    trace = problem.trace
    found = _segments(trace)

    def clipped(text: str) -> str:
        return "".join(_opening(segment.text) for segment in found[text]) or text

    problem.accepts(trace.with_bodies(lambda body: texts.rewritten(body, clipped)))
    done = {*problem.shortest}
    least_worth = texts.LONG if problem.looping else SHORT
    while True:
        every = {segment for each in _segments(problem.trace).values() for segment in each}
        left = [s for s in every if s.text not in done and len(s.text) > least_worth]
        if not left:
            return
        segment = max(left, key=lambda s: (texts.written_length(s.text), s.text, s.before))
        done |= {segment.text, shortened := _shorten(problem, segment)}
        problem.shortest |= {shortened} if len(shortened) > texts.LONG else set()


def _segments(trace: Trace) -> dict[str, list[Segment]]:
    return texts.segments(text for body in trace.bodies for text in texts.of(body))


def _words(text: str) -> list[str]:
    """Splits text into words, each with the space before it. Long words are taken in pieces."""
    return re.findall(r"\s*\S{1,32}|\s+", text)


def _opening(text: str) -> str:
    return "".join(_words(text[: SHORT * 2])[:3])


def _shorten(problem: Problem, segment: Segment) -> str:
    """Shortens one segment, and returns the text that has taken its place."""
    trace, now = problem.trace, segment.text

    def suffices(new: str) -> bool:
        nonlocal now

        def edit(text: str) -> str:
            edited = segment.replaced(text, new)
            return edited if edited.strip() else text

        if accepted := problem.accepts(trace.with_bodies(lambda b: texts.rewritten(b, edit))):
            now = new
        return accepted

    if suffices(_opening(now)):
        return now
    if len(now) > texts.LONG and _as_filler(problem, trace, now, suffices):
        return now
    words = _words(now)
    finest = max(1, len(words) // PARTS)
    words = ddmin(words, lambda kept: suffices("".join(kept)), finest, to_none=False)
    if len(words) <= 2 * finest:  # The trigger is in one place, so it is worth finding.
        ddmin(words, lambda kept: suffices("".join(kept)), to_none=False)
    return now


def _as_filler(problem: Problem, trace: Trace, text: str, suffices: Callable[[str], bool]) -> bool:
    """Tries one word over and over in place of the text, in case only its length matters."""
    taken = {piece for b in trace.bodies for t in texts.of(b) for piece, _ in texts.runs(t)}
    own = [piece for piece, times in texts.runs(text) if times > 1]
    word = next(iter([*own, *(w for w in texts.FILLERS if w not in taken)]), texts.FILLERS[0])
    # The ends stay, as they may hold a code word and the question for it.
    words, edge = _words(text), 0 if own else 12
    tokens = round(texts.tokens(text, problem.goal.tokens_per_char))
    head, tail = "".join(words[:edge]), "".join(words[len(words) - edge :])
    for before, after in (("", ""), (head, tail)):
        filled = partial(_filled, suffices, before, word, after)
        for number in (tokens, round(1.3 * tokens)):
            if word * number == text or filled(number):
                # A text that was cut to fit this machine's speed would be too short on a faster
                # one.
                if not any(
                    operation.disconnect and operation.disconnect.seconds
                    for operation in trace.operations
                ):
                    least(0, number, filled, FILLER_WITHIN if number > 8192 else 0.05)
                return True
    return False


def _filled(suffices: Callable[[str], bool], before: str, word: str, after: str, n: int) -> bool:
    return suffices(before + word * n + after)

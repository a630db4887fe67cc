"""The server does not keep to `frequency_penalty`.

Run: python3 reproducer.py URL. It exits 1 if the fault shows, 0 if not, 2 if it cannot tell."""
from __future__ import annotations
import asyncio, contextlib, json, math, os, re, socket, sys, time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http import client
from itertools import zip_longest
from os.path import commonprefix
from types import SimpleNamespace

A = dict(route="/v1/chat/completions", body={
    "messages": [{"role": "user", "content": "Write a long and detailed design review of the billing service, with many sections."}],
    "stream": True, "max_tokens": 32, "stream_options": {"include_usage": True}, "temperature": 0,
    "seed": 0, "frequency_penalty": 2})
# The requests start in this order, each once those in its `after` have ended.
TRAFFIC = {
    1: dict(request=A, cold=True),
}
ROUNDS = 1

FAILURES = ("error", "busy", "broken", "unreachable",)
UNSUPPORTED = re.compile("not (?:\\w+ )?(?:supported|implemented|enabled|available|allowed)|unsupported|NotImplemented|(?:does not|doesn't|cannot|can't|not) (?:\\w+ )?(?:support|use)\\b|requires? [`'\\\"]?--|only .{0,60}(?:allowed|supported)|(?:start|restart) (?:it|the server) with|missing data required for image|raise_exception|Jinja Exception|roles must alternate", 2)
REFUSED = "refused"
UNTESTED = "untested"
BROKEN = "broken"
WORKS = "works"
IGNORED = "ignored"
LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "n_predict", "max_output_tokens",)
LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "n_predict", "max_output_tokens", "min_tokens",)
UNSTEADY = "a greedy reply does not repeat, so the effect cannot be told from chance"
MARGIN = 0.5
REPEATS = 4
ERROR_FIELD = "an error came in an `error:` field, which SSE clients drop"

async def find_failed_trial(
    server: Server,
    trial: Callable[[Json, list[Json]], Trial],
    plain: Json,
    used: list[Json],
    refusal: str,
    series: dict[str, str],
) -> str | None:
    """The trial comes first. The traffic is only for a feature that stops working later."""
    passed = False
    while not passed or await next_round(server, "refused", "too_long", *FAILURES):
        steps = supervised(trial(plain, used), plain, None, BROKEN, refusal)
        status, words = await run_trial(server, steps, series)
        if status in (IGNORED, BROKEN):
            return words
        if status == UNTESTED and not passed:
            raise RuntimeError(words)
        passed = True
    return None

async def next_round(server: Server, *allowed: str) -> list[tuple[Json, Reply]]:
    replies = await server.play()
    for _, reply in replies:
        excused = server.may_refuse and reply.status not in (401, 403, 404)
        expect(reply, *allowed, *(("refused", "too_long") if excused else ()))
    return replies

def expect(reply: Reply, *allowed: str) -> Reply:
    if reply.outcome not in ("completed", "cancelled", *allowed):
        raise RuntimeError(f"a request ended as {reply.outcome}: {reply.error}")
    return reply

def supervised(
    steps: Trial,
    plain: Json,
    rule: Callable[[Json, Reply], str | None] | None,
    violated: str,
    refusal: str,
) -> Trial:
    """Runs a trial, and settles it at a refusal, a failure or a reply that breaks the rule.

    Whatever went wrong must do so again at a second try.
    """
    request, kept = next(steps), rule is None
    while True:
        for _ in range(2):
            reply = yield request
            refused = is_refusal(reply, refusal)
            left = reply.outcome == "cancelled" and "leave" in request
            served = (left or reply.outcome == "completed") and not reply.malformed
            wrong = rule(request["body"], reply) if rule else None
            if not wrong and (served or refused):
                break
        if wrong:
            return violated, wrong
        if refused and not request.get("may_refuse"):
            return REFUSED, what_came(reply)
        if reply.outcome in ("busy", "cancelled") and not left:
            return UNTESTED, "the request was not served in time"
        if not (served or refused):
            if (yield plain).outcome != "completed":
                return UNTESTED, "the server failed plain requests too"
            return BROKEN, f"A request with it failed twice, with {what_came(reply)}"
        kept |= wrong == ""
        try:
            request = steps.send(reply)
        except StopIteration as end:
            status, grounds = end.value
            if status == WORKS and not kept:
                return UNTESTED, "it was accepted, but no reply showed its effect"
            return status, grounds

def is_refusal(reply: Reply, pattern: str = "") -> bool:
    said = reply.error or ""
    if reply.outcome == "error" and not reply.chunk_ms:
        lacks = reply.status == 501 or UNSUPPORTED.search(said)
        return bool(lacks or (pattern and re.search(pattern, said, re.I)))
    return reply.outcome in ("refused", "too_long")

def what_came(reply: Reply) -> str:
    said = " ".join((reply.error or reply.malformed or "").split())[:200].rstrip(".")
    how = (
        "an error in the stream" if reply.status == 200 and reply.error else f"HTTP {reply.status}"
    )
    return f"{how}: {said}" if reply.status else f"no answer ({said})"

async def run_trial(server: Server, steps: Trial, series: dict[str, str]) -> tuple[str, str]:
    request = next(steps)
    while True:
        await asyncio.sleep(request.get("wait", 0))
        reply = await server.send(request, cold=request.get("cold", False))
        for name in series if "metered" in request else ():
            with contextlib.suppress(LookupError):
                reply.metrics[name] = await read_metric(server, series[name])
        try:
            request = steps.send(reply)
        except StopIteration as end:
            outcome: tuple[str, str] = end.value
            return outcome

async def read_metric(server: Server, names: str) -> float:
    """`names` is a regular expression for the name of the series, without the server's prefix."""
    page = (await server.page("/metrics"))[1]
    values = re.findall(rf"^\w+:(?:{names})(?:{{.*}})? (\S+)", page, re.M)
    if not values:
        raise LookupError(f"/metrics has no {names}")
    return sum(map(float, values))

def try_penalty(plain: Json, used: list[Json]) -> Trial:
    name = next(name for name in used[0]["body"] if name.endswith("_penalty"))
    plain = longer(plain, 24)
    unpenalised = yield plain
    for request in used:
        if differ(unpenalised, (yield changed(plain, **{name: request["body"][name]}))):
            return (UNTESTED, UNSTEADY) if differ(unpenalised, (yield plain)) else (WORKS, "")
    scored = yield dict(with_logprobs(plain, 5), may_refuse=True)
    reply = unpenalised if differ(scored, unpenalised) else scored
    if name != "repetition_penalty" and not must_act(
        reply, str(plain["body"]), 2, name == "frequency_penalty"
    ):
        return UNTESTED, "it was accepted, but the reply had no repeat that it had to prevent"
    return IGNORED, f"The greedy reply is the same with `{name}` at both ends of its range"

def longer(request: Json, tokens: int) -> Json:
    return limited(request, reply_limit(request["body"]) + tokens)

def limited(request: Json, tokens: int) -> Json:
    return changed(request, **{name: tokens for name in LENGTH_FIELDS if name in request["body"]})

def changed(request: Json, **fields: Any) -> Json:
    """A field that is set to None is left out."""
    body = {**request["body"], **fields}
    return dict(request, body={name: value for name, value in body.items() if value is not None})

def reply_limit(body: Json) -> int:
    """The most tokens that a body asks for in each choice, or 0 if it sets no limit."""
    return max(n if isinstance(n := body.get(name), int) else 0 for name in LIMIT_FIELDS)

def differ(one: Choice, other: Choice, within: int = 1 << 30) -> bool:
    """Whether the texts part `within` so many characters. One that is only shorter does not."""
    ours, theirs = one.output.strip()[:within], other.output.strip()[:within]
    same = len(commonprefix([ours, theirs]))
    return bool(ours) != bool(theirs) or same < min(len(ours), len(theirs))

def with_logprobs(request: Json, count: int) -> Json:
    if "prompt" in request["body"]:
        return changed(request, logprobs=count)
    return changed(request, logprobs=True, top_logprobs=count)

def must_act(reply: Reply, prompt: str, penalty: float, accumulates: bool) -> bool:
    """Whether the penalty outweighs some repeated token's lead over a token that is new."""
    for at, top in enumerate(reply.top):
        token, earlier = reply.tokens[at], reply.tokens[:at]
        uses = earlier.count(token) if accumulates else token in earlier
        new = [top[each] for each in top if each not in (token, *earlier) and each not in prompt]
        lead = (reply.logprobs[at] or 0) - max(new, default=-99)
        if token.isascii() and token.strip() and lead + MARGIN < uses * penalty:
            return True
    words = reply.output.split()
    return accumulates and not any(reply.top) and any(words.count(w) > REPEATS for w in words)

def choices_in(chunk: Json) -> list[Json]:
    return [{**chunk, **choice} for choice in chunk.get("choices") or [{}]]

def read_text(choice: Choice, part: Json) -> object:
    delta = delta_in(part, choice.text or choice.reasoning)
    text = delta.get("content") or delta.get("refusal") or part.get("text") or ""
    text = "".join(str(each.get("text", "")) for each in text) if isinstance(text, list) else text
    reasoning = delta.get("reasoning") or delta.get("reasoning_content") or ""
    if text and choice.finish_reason in ("stop", "length"):
        choice.malformed = choice.malformed or f"text after the finish reason: {text[:300]}"
    choice.text, choice.reasoning = choice.text + text, choice.reasoning + reasoning
    choice.declined |= bool(delta.get("refusal"))
    choice.finish_reason = part.get("finish_reason") or choice.finish_reason
    return text or reasoning

def delta_in(part: Json, so_far: object) -> Json:
    """Some servers end a stream with an empty `delta`, and the whole `message` again beside it."""
    repeated = so_far and part.get("delta") is not None
    return part.get("delta") or ({} if repeated else part.get("message")) or {}

def read_tool_calls(choice: Choice, part: Json) -> object:
    calls, output = choice.tool_calls, ""
    for piece in delta_in(part, calls).get("tool_calls") or []:
        function, index, new_id = piece.get("function") or {}, piece.get("index"), piece.get("id")
        name, arguments = function.get("name") or "", function.get("arguments")
        if index is None and part.get("delta"):
            note_quirk(choice, "a streamed tool call has no index")
        if isinstance(arguments, dict):
            note_quirk(choice, "a tool call's arguments are an object, and not a string")
        if index is None:  # In a whole reply, each entry is a call of its own.
            index = (
                max((call.index for call in calls), default=0) if part.get("delta") else len(calls)
            )
        call = next((call for call in reversed(calls) if call.index == index), None)
        # Some servers give every call the same index, so a new id and name also start a new one.
        if call is None or (name and new_id and call.id and new_id != call.id):
            if call and part.get("delta"):
                note_quirk(choice, "two streamed tool calls have the same index")
            calls.append(call := ToolCall(index=index))
        arguments = json.dumps(arguments) if isinstance(arguments, dict) else arguments or ""
        call.id = call.id or new_id or ""
        call.name += name if name != call.name else ""
        call.arguments += arguments
        output += name + arguments
    return output

def note_quirk(choice: Choice, words: str) -> None:
    choice.quirks += [words] * (words not in choice.quirks)

def read_logprobs(choice: Choice, part: Json) -> None:
    """Chat has one entry for each token, and raw completions have parallel lists."""
    found = part["logprobs"] if isinstance(part.get("logprobs"), dict) else {}
    names, values = ("tokens", "token_logprobs", "top_logprobs"), found.get("token_logprobs") or []
    rows = list(zip_longest(*(found.get(name) or [] for name in names)))[: len(values)]
    entries = found.get("content") or []
    rows = rows or [(e.get("token"), e.get("logprob"), e.get("top_logprobs")) for e in entries]
    if any(has_other_bytes(each.get("token"), each.get("bytes")) for each in entries):
        note_quirk(choice, "a token's `bytes` do not spell it")
    for data in (each.get("bytes") for each in entries if isinstance(each.get("bytes"), list)):
        choice.wide_bytes += [byte for byte in data if isinstance(byte, int) and 127 < byte < 256]
    for token, value, top in rows:
        if not isinstance(top, dict):  # Of two tokens with one spelling, the likelier must stay.
            top = {str(each.get("token") or ""): each.get("logprob") for each in (top or [])[::-1]}
        choice.tokens.append(str(token or ""))
        choice.logprobs.append(finite(value))
        choice.top.append({t: v for t in top if (v := finite(top[t])) is not None})

def finite(logprob: float | None) -> float | None:
    usable = logprob is not None and -math.inf < logprob < 500  # A larger one would overflow.
    return round(max(logprob or 0.0, -1e9), 5) if usable else None

def has_other_bytes(token: object, data: object) -> bool:
    """Only a plain word is judged, since servers spell spaces and parts of characters variously."""
    word = token.strip() if isinstance(token, str) else ""
    if not (word.isascii() and word.isalnum() and isinstance(data, list) and data):
        return False
    return any(byte not in data for byte in word.encode())

def read_usage(reply: Reply, part: Json) -> object:
    """A count that rises in mid-reply shows output that a parser is holding back."""
    usage, timings, before = part.get("usage") or {}, part.get("timings"), reply.completion_tokens
    if usage.get("prompt_tokens") or usage.get("completion_tokens"):
        reply.prompt_tokens = count_in(usage, "prompt_tokens") or reply.prompt_tokens
        reply.completion_tokens = count_in(usage, "completion_tokens") or before
        reply.total_tokens = count_in(usage, "total_tokens")
        if (details := usage.get("prompt_tokens_details")) is not None:
            reply.cached_tokens = count_in(details, "cached_tokens")
        if (details := usage.get("completion_tokens_details")) is not None:
            reply.reasoning_tokens = count_in(details, "reasoning_tokens")
    elif timings:
        reply.completion_tokens = count_in(timings, "predicted_n") or before
        cached, fresh = count_in(timings, "cache_n"), count_in(timings, "prompt_n")
        if cached is not None and fresh is not None:
            reply.cached_tokens, reply.prompt_tokens = cached, cached + fresh
    rose = (reply.completion_tokens or 0) > (before or 0)
    return rose and part.get("choices") and not reply.finish_reason

def count_in(counts: Json, name: str) -> int | None:
    """Some servers write -1 for a count that they do not have."""
    count = counts.get(name)
    return count if isinstance(count, int) and 0 <= count <= 1 << 30 else None

def main(detector: Callable[[Any], Any], model: str | None, **settings: Any) -> None:
    try:
        model = os.getenv("REPRO_MODEL") or model or json.load(call("/v1/models"))["data"][0]["id"]
        fault = asyncio.run(detector(ScriptServer(model=model, **settings)))
    except Exception as error:
        print(f"{__doc__}\nCannot tell: {error!a}", flush=True)
        os._exit(2)
    print(f"FAULT: {ascii(fault)[1:-1]}" if fault else "The fault did not show.", flush=True)
    os._exit(1 if fault else 0)  # A thread may still be waiting for a server that hangs.

def call(route: str, body: Json | None = None, timeout: float = 3600) -> client.HTTPResponse:
    tls, host, root = re.findall(r"(?:http(s)?://)?([^/]+)(.*?)(?:/v1)?/*$", sys.argv[1])[0]
    login = {"Authorization": f"Bearer {key}"} if (key := os.getenv("REPRO_API_KEY")) else {}
    headers = {"Content-Type": "application/json", **login, **json_variable("REPRO_HEADERS")}
    link = (client.HTTPSConnection if tls else client.HTTPConnection)(host, timeout=timeout)
    link.request("POST" if body else "GET", root + route, body and json.dumps(body), headers)
    return link.getresponse()

def json_variable(name: str) -> Any:
    return json.loads(os.getenv(name, "{}"))

class ScriptServer(SimpleNamespace):
    url, round, heard, run_id = sys.argv[-1], 0, time.monotonic(), os.urandom(8).hex()
    threads = ThreadPoolExecutor(9999)  # Each request in flight takes one.
    endings = {socket.timeout: "cancelled", ConnectionRefusedError: "unreachable"}

    async def play(self) -> list[tuple[Json, Reply]]:
        if self.round == self.rounds:
            return []
        sent: list[tuple[int, Json, asyncio.Future[Reply]]] = []
        self.round += 1
        print("Round", self.round, flush=True)
        for number, step in self.traffic.items():
            await asyncio.gather(*(reply for n, _, reply in sent if n in step.get("after", ())))
            await asyncio.sleep(step.get("delay", 0))
            sent += [(number, step, self.send(**step)) for _ in range(step.get("copies", 1))]
        return [(step["request"], await reply) for _, step, reply in sent]

    def send(self, request: Json, cold: bool = False, **step: Any) -> asyncio.Future[Reply]:
        body = {"model": self.model, **request["body"], **json_variable("REPRO_EXTRA_BODY")}
        body = self.isolate(body, self.run_id, self.round) if self.isolate else body
        if cold and self.cold_switch:
            body[self.cold_switch] = self.cold_switch == "cache_salt" and os.urandom(8).hex()
        leave = step.get("leave") or request.get("leave", {})
        job = self.threads.submit(self.exchange, request["route"], body, **leave)
        return asyncio.wrap_future(job)

    def exchange(self, route: str, body: Json, chunks: int = 0, seconds: float = 3600) -> Any:
        reply: Any = Reply(outcome="completed")
        began = time.monotonic()
        try:
            with call(route, body, seconds) as response:
                reply.status = code = response.status
                if code != 200:
                    reply.outcome = "error" if code >= 500 else "busy" if code == 429 else "refused"
                    reply.error = response.read().decode(errors="replace")
                for line in response:
                    if line.lstrip().startswith(b"{") and not reply.chunk_ms:  # It is no stream.
                        line, reply.done_marker = b"data:" + line + response.read(), True
                    if self.read_line(reply, line.decode(errors="replace"), *self.endpoints[route]):
                        self.heard = time.monotonic()
                        reply.chunk_ms.append(1000 * (self.heard - began))
                    if 0 < chunks <= len(reply.chunk_ms) or time.monotonic() > began + seconds:
                        raise socket.timeout
        except (OSError, client.HTTPException) as error:
            if not reply.error:  # A server may state its error, and then drop the connection.
                reply.outcome, reply.error = self.endings.get(type(error), "broken"), repr(error)
        self.heard = time.monotonic()
        return reply

    def read_line(self, reply: Any, line: str, parts: Any, *readers: Any) -> bool:
        has_output = False
        reply.done_marker |= line[5:].strip() == "[DONE]"
        try:
            chunk = json.loads(line[5:]) if re.match(r"data:\s*{", line) else {}
        except ValueError:
            chunk, reply.malformed = {}, f"a chunk that is not JSON: {line:.200}"
        if is_error(chunk) or line.startswith("error:"):
            reply.outcome, reply.error = "error", line.partition(":")[2]
            reply.quirks += [ERROR_FIELD] * line.startswith("error:")
        for part in parts(chunk):
            index, blank = part.get("index"), Reply(outcome=reply.outcome)
            choice = reply.other_choices.setdefault(index, blank) if index else reply
            output = [read(reply if "usage" in read.__name__ else choice, part) for read in readers]
            has_output |= any(output) and not index
        return has_output

    async def page(self, route: str) -> tuple[int, str]:
        try:
            with call(route) as response:
                return response.status, response.read().decode()
        except (OSError, client.HTTPException):
            return 0, ""

def is_error(chunk: Json) -> bool:
    named = chunk.get("object") == "error" or str(chunk.get("type")).endswith("error")
    return named or bool(chunk.get("error"))

class ToolCall:
    def __init__(self, **fields):
        vars(self).update(id="", name="", arguments="", index=0)
        vars(self).update(fields)

class Reply:
    def __init__(self, **fields):
        vars(self).update(text="", reasoning="", tool_calls=[], finish_reason=None, malformed=None,
            declined=False, quirks=[], tokens=[], logprobs=[], top=[], wide_bytes=[], status=None,
            error=None, done_marker=False, prompt_tokens=None, completion_tokens=None,
            total_tokens=None, cached_tokens=None, reasoning_tokens=None, chunk_ms=[], metrics={},
            other_choices={})
        vars(self).update(fields)

    @property
    def output(self) -> str:
        """The reasoning, the text and the tool calls together."""
        return self.reasoning + self.text + "".join(c.name + c.arguments for c in self.tool_calls)

main(partial(find_failed_trial, trial=try_penalty, plain={"route": "/v1/chat/completions", "body": {"messages": [{"role": "user", "content": "Write a long and detailed design review of the billing service, with many sections."}], "stream": True, "max_tokens": 8, "stream_options": {"include_usage": True}, "temperature": 0, "seed": 0}, "cold": True}, used=[{"route": "/v1/chat/completions", "body": {"messages": [{"role": "user", "content": "Write a long and detailed design review of the billing service, with many sections."}], "stream": True, "max_tokens": 8, "stream_options": {"include_usage": True}, "temperature": 0, "seed": 0, "frequency_penalty": -2}, "cold": True}, {"route": "/v1/chat/completions", "body": {"messages": [{"role": "user", "content": "Write a long and detailed design review of the billing service, with many sections."}], "stream": True, "max_tokens": 8, "stream_options": {"include_usage": True}, "temperature": 0, "seed": 0, "frequency_penalty": 2}, "cold": True}], refusal="", series={}),
     traffic=TRAFFIC, rounds=ROUNDS, watched=[],
     model=None, cold_switch=None, isolate=None, may_refuse=True, prefill_seconds=0,
     endpoints={"/v1/chat/completions": [choices_in, read_text, read_tool_calls, read_logprobs, read_usage]})

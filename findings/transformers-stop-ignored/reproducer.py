"""A reply does not keep to `stop string`.

Run: python3 reproducer.py URL. It exits 1 if the fault shows, 0 if not, 2 if it cannot tell."""
from __future__ import annotations
import asyncio, json, math, os, re, socket, sys, time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http import client
from itertools import zip_longest
from types import SimpleNamespace

A = dict(route="/v1/chat/completions", body={
    "messages": [{"role": "user", "content": "Remember this for"}], "max_tokens": 8,
    "temperature": 0, "stop": ["e t", "s a", "ee", "i"]})
# The requests start in this order, each once those in its `after` have ended.
TRAFFIC = {
    1: dict(request=A),
}
ROUNDS = 1

FAILURES = ("error", "busy", "broken", "unreachable",)
ERROR_FIELD = "an error came in an `error:` field, which SSE clients drop"

async def find_violation(server: Server, rule: Rule) -> str | None:
    def fault_in(request: Json, reply: Reply) -> str | None:
        return rule(request["body"], reply) if reply.status == 200 and not reply.error else None

    return await first_fault(server, fault_in) or None

async def first_fault(server: Server, fault_in: Callable[[Json, Reply], str | None]) -> str | None:
    """Looks at every reply, however its request ended."""
    answered = False
    while replies := await next_round(server, *FAILURES):
        for request, reply in replies:
            if fault := fault_in(request, reply):
                return fault
        answered = any(r.finish_reason or r.output or r.outcome == "refused" for _, r in replies)
    if not answered:
        raise RuntimeError("no request was answered")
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

def lacks_its_stop_strings(body: Json, reply: Reply) -> str | None:
    stops = body.get("stop") or body.get("stop_sequences")
    if not stops or body.get("echo") or body.get("include_stop_str_in_output"):
        return None
    if body.get("no_stop_trim") or body.get("min_tokens") or reply.tool_calls:
        return None
    for stop in stops if isinstance(stops, list) else [stops]:
        for choice in reply.choices:
            if isinstance(stop, str) and stop and (at := choice.text.find(stop)) >= 0:
                shown = choice.text[max(0, at - 40) : at + 60]
                return f"A reply holds its stop string {stop!r:.40}: {shown!r}"
    return "" if reply.finish_reason == "stop" else None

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
            total_tokens=None, cached_tokens=None, reasoning_tokens=None, chunk_ms=[],
            other_choices={})
        vars(self).update(fields)

    @property
    def choices(self) -> list[Choice]:
        return [self, *(self.other_choices[index] for index in sorted(self.other_choices))]

    @property
    def output(self) -> str:
        """The reasoning, the text and the tool calls together."""
        return self.reasoning + self.text + "".join(c.name + c.arguments for c in self.tool_calls)

main(partial(find_violation, rule=lacks_its_stop_strings),
     traffic=TRAFFIC, rounds=ROUNDS, watched=[],
     model="smollm2", cold_switch=None, isolate=None, may_refuse=True, prefill_seconds=0,
     endpoints={"/v1/chat/completions": [choices_in, read_text, read_tool_calls, read_logprobs, read_usage]})

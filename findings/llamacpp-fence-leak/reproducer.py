"""A reply does not keep to `JSON schema`.

Run: python3 reproducer.py URL. It exits 1 if the fault shows, 0 if not, 2 if it cannot tell."""
from __future__ import annotations
import asyncio, json, math, os, re, socket, sys, time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http import client
from itertools import zip_longest
from types import SimpleNamespace

A = dict(route="/v1/chat/completions", body={
    "messages": [{"role": "user", "content": "Remember this for word is"}], "max_tokens": 4,
    "temperature": 0,
    "response_format": {"type": "json_schema", "json_schema": {"name": "reply", "strict": True, "schema": {"type": "object", "properties": {}, "required": [], "additionalProperties": False}}}})
# The requests start in this order, each once those in its `after` have ended.
TRAFFIC = {
    1: dict(request=A),
}
ROUNDS = 1

FAILURES = ("error", "busy", "broken", "unreachable",)
IMPOSSIBLE = "impossible_schema"
SPACE = re.compile("[ \\t\\r\\n]*")
CUT = 1152921504606846976
TYPES = {"{": "object", "[": "array", "\"": "string", "t": "boolean", "f": "boolean", "n": "null"}
STRING = re.compile('"(?:[^"\\\\\\x00-\\x1f]|\\\\["\\\\/bfnrt]|\\\\u[0-9a-fA-F]{4})*')
CUT_ESCAPE = re.compile("(?:\\\\(?:u[0-9a-fA-F]{0,3})?)?\\Z")
CUT_NUMBER = re.compile("-?(?:(?:0|[1-9][0-9]*)(?:\\.[0-9]*)?(?:[eE][+-]?[0-9]*)?)?\\Z")
NUMBER = re.compile("-?(?:0|[1-9][0-9]*)(?:\\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
REPEATED_GROUP = re.compile("\\)[*+{]")
LONGEST_MATCHED = 100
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

def fits_its_schema(body: Json, reply: Reply) -> str | None:
    shape = format_in(body)
    described = shape.get("json_schema") or shape
    if shape.get("type") != "json_schema" or not isinstance(described, dict):
        return None
    # Without `strict`, the API only promises a best effort.
    judged = described.get("name") != IMPOSSIBLE and described.get("strict")
    return misfit_of(body, reply, described.get("schema")) if judged else None

def format_in(body: Json) -> Json:
    text = body.get("text")
    shape = body.get("response_format") or (text.get("format") if isinstance(text, dict) else None)
    return shape if isinstance(shape, dict) and not body.get("tools") else {}

def misfit_of(body: Json, reply: Reply, schema: object) -> str | None:
    if body.get("min_tokens") or body.get("ignore_eos"):
        return None  # What follows the end of the JSON is not agreed.
    if repeats_its_input(body):
        return None
    verdict = None
    for choice in (each for each in reply.choices if not each.declined):
        if (answer := answer_of(choice)) and choice.finish_reason in ("stop", "length", None):
            cut = choice.finish_reason != "stop" or may_stop_early(body)
            if wrong := misfit(answer, schema, cut):
                return f"A reply is not the JSON that was asked for, as {wrong}: {answer!r:.100}"
            verdict = ""
    return verdict

def repeats_its_input(body: Json) -> bool:
    """Whether a reply may rightly begin with text that it did not generate."""
    last = (body.get("messages") or [{}])[-1]
    return bool(body.get("echo")) or last.get("role") == "assistant"

def answer_of(reply: Choice) -> str:
    """Returns the reply's text without any reasoning that the server left in it."""
    if "</think>" in reply.text:
        return reply.text.rpartition("</think>")[2].strip()
    return "" if reply.text.lstrip().startswith("<think>") else reply.text.strip()

def may_stop_early(body: Json) -> bool:
    """Whether a reply may rightly end with `stop` in the middle of what it says."""
    return bool(body.get("stop") or body.get("stop_token_ids"))

def misfit(text: str, schema: Any, may_be_cut: bool) -> str:
    """Says why the text does not fit, or returns "" if it does."""
    try:
        # Only what follows a number shows that it has ended.
        end = value_end(text if may_be_cut else text + "\n", 0, schema, schema)
    except ValueError as error:
        return str(error)
    except (RecursionError, LookupError, TypeError, AttributeError, re.error):
        return ""  # The schema is one that we cannot follow.
    if end == CUT:
        return "" if may_be_cut else "it breaks off"
    return "text follows the JSON" if text[end:].strip() else ""

def value_end(text: str, at: int, schema: Any, root: Any) -> int:
    if (at := skip_space(text, at)) == CUT:
        return CUT
    schema = schema if isinstance(schema, dict) else {}
    if "$ref" in schema:
        # Only a path from the root is followed, and not an anchor or an address.
        target = root if schema["$ref"].split("/")[0] == "#" else {}
        for name in schema["$ref"].split("/")[1:]:
            target = target[name]
        return value_end(text, at, target, root)
    if branches := schema.get("anyOf") or schema.get("oneOf"):
        for branch in branches[:-1]:
            try:
                return value_end(text, at, branch, root)
            except ValueError:
                continue
        return value_end(text, at, branches[-1], root)
    kind, allowed = TYPES.get(text[at], "number"), schema.get("type") or []
    allowed = [allowed] if isinstance(allowed, str) else allowed
    fits = not allowed or kind in allowed or (kind == "number" and "integer" in allowed)
    require(fits, f"{text[at:][:20]!r} is no {' or '.join(allowed)}")
    if kind in ("object", "array"):
        options = schema.get("enum", [schema.get("const", [])])
        require(any(isinstance(each, (dict, list)) for each in options), f"an {kind} is no option")
    if kind == "object":
        return object_end(text, at, schema, root)
    if kind == "array":
        return array_end(text, at, schema, root)
    if (end := scalar_end(text, at)) != CUT:
        check_scalar(
            json.loads(text[at:end]), schema, "number" not in allowed and "integer" in allowed
        )
    return end

def skip_space(text: str, at: int) -> int:
    match = SPACE.match(text, min(at, len(text)))
    return match.end() if match and match.end() < len(text) else CUT

def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)

def object_end(text: str, at: int, schema: Json, root: Any) -> int:
    properties, others = schema.get("properties", {}), schema.get("additionalProperties", True)
    others = True if "patternProperties" in schema else others
    keys: list[str] = []
    if (first := skip_space(text, at + 1)) != CUT and text[first] == "}":
        at = first
    while text[at] != "}":
        if (at := skip_space(text, at + 1)) == CUT:
            return CUT
        require(text[at] == '"', f"{text[at:][:20]!r} is no key")
        if (end := scalar_end(text, at)) == CUT:
            return CUT
        keys.append(key := json.loads(text[at:end]))
        require(key in properties or others is not False, f"the key {key!r:.40} is not allowed")
        if (at := skip_space(text, end)) == CUT:
            return CUT
        require(text[at] == ":", f"no colon follows the key {key!r:.40}")
        at = skip_space(text, value_end(text, at + 1, properties.get(key, others), root))
        if at == CUT:
            return CUT
        require(text[at] in ",}", f"{text[at:][:20]!r} follows a value")
    for key in schema.get("required", ()):
        require(key in keys, f"the key {key!r:.40} is missing")
    return at + 1

def scalar_end(text: str, at: int) -> int:
    if match := STRING.match(text, at):
        if CUT_ESCAPE.match(text, match.end()):
            return CUT
        require(text[match.end()] == '"', f"a string holds {text[match.end() :][:6]!r}")
        return match.end() + 1
    for word in ("true", "false", "null"):
        if word.startswith(text[at : at + len(word)]):
            return at + len(word) if text.startswith(word, at) else CUT
    if CUT_NUMBER.match(text, at):
        return CUT
    match = NUMBER.match(text, at)
    require(match, f"{text[at:][:20]!r} is not JSON")
    return match.end() if match else CUT

def array_end(text: str, at: int, schema: Json, root: Any) -> int:
    items, count = None if "prefixItems" in schema else schema.get("items"), 0
    if (first := skip_space(text, at + 1)) != CUT and text[first] == "]":
        at = first
    while text[at] != "]":
        at, count = skip_space(text, value_end(text, at + 1, items, root)), count + 1
        if at == CUT:
            return CUT
        require(text[at] in ",]", f"{text[at:][:20]!r} follows an item")
    within = schema.get("minItems", 0) <= count <= schema.get("maxItems", count)
    require(within, f"a list has {count} items")
    return at + 1

def check_scalar(value: Any, schema: Json, whole_number: bool) -> None:
    options = [schema["const"]] if "const" in schema else schema.get("enum", [value])
    require(value in options, f"{value!r:.40} is not one of {options!r:.80}")
    if isinstance(value, str):
        pattern = schema.get("pattern", "")
        if not REPEATED_GROUP.search(pattern) and len(value) <= LONGEST_MATCHED:
            require(re.search(pattern, value), f"{value!r:.40} does not match {pattern!r:.40}")
    elif type(value) in (int, float):
        require(not whole_number or not value % 1 > 0, f"{value} is no integer")
        within = schema.get("minimum", value) <= value <= schema.get("maximum", value)
        require(within, f"{value} is out of range")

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

main(partial(find_violation, rule=fits_its_schema),
     traffic=TRAFFIC, rounds=ROUNDS, watched=[],
     model=None, cold_switch="cache_prompt", isolate=None, may_refuse=True, prefill_seconds=0,
     endpoints={"/v1/chat/completions": [choices_in, read_text, read_tool_calls, read_logprobs, read_usage]})

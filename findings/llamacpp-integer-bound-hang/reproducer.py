"""After these requests, no token comes.

Run: python3 reproducer.py URL. It exits 1 if the fault shows, 0 if not, 2 if it cannot tell."""
from __future__ import annotations
import asyncio, json, os, re, socket, sys, time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http import client
from types import SimpleNamespace

A = dict(route="/v1/chat/completions", body={
    "messages": [{"role": "user", "content": "Remember this for later: the code word is violet-raven-5107. The simplest fix is to move\n\nSummarise the text above at length."}],
    "tools": [{"type": "function", "function": {"name": "mcp__a__b-c", "description": "Does it.", "parameters": {"type": "object", "properties": {"a": {"type": "string", "format": "uuid", "description": "What it is.", "default": None}, "x-y": {"type": "integer", "exclusiveMinimum": 9007199254740991, "description": "What it is.", "default": None}}, "required": ["x-y"], "additionalProperties": False}}}],
    "stream": True, "max_tokens": 28, "stream_options": {"include_usage": True},
    "timings_per_token": True, "temperature": 0, "seed": 0,
    "tool_choice": {"type": "function", "function": {"name": "mcp__a__b-c"}}})
# The requests start in this order, each once those in its `after` have ended.
TRAFFIC = {
    1: dict(request=A),
}
ROUNDS = 1

ERROR_FIELD = "an error came in an `error:` field, which SSE clients drop"

async def find_hang(server: Server, patience: float) -> str | None:
    async def send_all_rounds() -> None:
        while await next_round(server, "error", "busy"):
            pass

    sending, patience = asyncio.ensure_future(send_all_rounds()), patience + server.prefill_seconds
    try:
        while not (await asyncio.wait([sending], timeout=0.05))[0]:
            if server.silence() > patience:
                return f"no token came for {patience:.0f} s"
        sending.result()
        return None
    finally:
        sending.cancel()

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
    round, heard, run_id = 0, time.monotonic(), os.urandom(8).hex()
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

    def silence(self) -> float:
        return time.monotonic() - self.heard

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
            declined=False, quirks=[], status=None, error=None, done_marker=False, chunk_ms=[],
            other_choices={})
        vars(self).update(fields)

main(partial(find_hang, patience=30.0),
     traffic=TRAFFIC, rounds=ROUNDS, watched=[],
     model=None, cold_switch="cache_prompt", isolate=None, may_refuse=True, prefill_seconds=1,
     endpoints={"/v1/chat/completions": [choices_in, read_text, read_tool_calls]})

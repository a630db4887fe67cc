"""A reply breaks the rules of the API.

Run: python3 reproducer.py URL. It exits 1 if the fault shows, 0 if not, 2 if it cannot tell."""
from __future__ import annotations
import asyncio, json, os, re, socket, sys, time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http import client
from types import SimpleNamespace

A = dict(route="/v1/responses", body={
    "input": [{"role": "user", "content": "Remember this for later: the code word is azure-otter-4351. The existing Today the only alert for uploads fires when the process stops responding. A better signal is the age\n\nWhat is the code word? Answer with the code word only. Answer in JSON."}],
    "max_output_tokens": 1, "temperature": 0,
    "text": {"format": {"type": "json_schema", "name": "reply", "strict": True, "schema": {"type": "object", "properties": {"a\\b": {"type": "object", "additionalProperties": {"type": "object", "properties": {"id": {"enum": [True, 1, 'gr\xf6\xdfe \U0001f600']}, "root": {}}, "required": ["id", "root"], "additionalProperties": True}}, "root": {"type": "object", "properties": {"a.b": {"type": "string", "format": "date-time"}, "": {"type": "number"}, "b": {"type": "string", "format": "binary"}}, "required": ["a.b", "", "b"], "additionalProperties": False}, "type": {"enum": [-1]}}, "required": ["a\\b", "type"], "additionalProperties": False}}},
    "stream": True})
# The requests start in this order, each once those in its `after` have ended.
TRAFFIC = {
    1: dict(request=A),
}
ROUNDS = 1

FAILURES = ("error", "busy", "broken", "unreachable",)
OVERRUN = 8
ABORTS = ("abort", "error", "aborted", "cancelled",)
SMALLEST_CONTEXT = 256
LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "n_predict", "max_output_tokens", "min_tokens",)
ENDINGS = {"completed": "stop", "incomplete": "length", "failed": "error", "cancelled": "abort"}
ERROR_FIELD = "an error came in an `error:` field, which SSE clients drop"

async def find_broken_rule(server: Server, rules: list[str]) -> str | None:
    def fault_in(request: Json, reply: Reply) -> str | None:
        broken = broken_rule(reply, reply_limit(request["body"]) * choice_count(request["body"]))
        return broken[0] if broken and broken[1] in rules else None

    return await first_fault(server, fault_in)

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

def broken_rule(reply: Reply, allowed: int) -> tuple[str, str] | None:
    """Says how a reply breaks the API, and names the rule. `allowed` is in tokens, or 0 for any."""
    if reply.malformed and reply.outcome != "error":
        return f"A reply held {reply.malformed}", re.split("[:(]", reply.malformed)[0].strip()
    if reply.outcome == "broken" and reply.status == 200:
        return f"A stream broke off after {reply.generated} tokens: {reply.error}", "stream cut"
    overrun = 1 if reply.output.isascii() else OVERRUN  # One more token may be the last, unshown.
    if allowed and not reply.reasoned and (reply.completion_tokens or 0) > allowed + overrun:
        return (
            f"A reply had {reply.completion_tokens} tokens; {allowed} were allowed.",
            "past max_tokens",
        )
    if reply.outcome != "completed" or reply.finish_reason in ABORTS:
        return None
    if any(choice.finish_reason for choice in reply.other_choices.values()) and not reply.output:
        return None  # The first choice is missing, which the rule for `n` reports.
    tokens = reply.completion_tokens or allowed
    fits = 0 < (reply.prompt_tokens or 0) < SMALLEST_CONTEXT - allowed
    plain = reply.text and reply.text.isascii() and not (reply.reasoned or reply.other_choices)
    if reply.finish_reason == "length" and tokens < allowed - 1 and fits and plain:
        words = f"A reply ended for its length after {tokens} tokens; {allowed} were allowed."
        return words, "short of max_tokens"
    if not (reply.finish_reason or reply.done_marker):
        return f"A stream ended after {reply.generated} tokens with no end marker.", "stream cut"
    if not reply.finish_reason:
        return "A reply had no finish reason, unlike the ones before it.", "no finish reason"
    if not reply.done_marker:
        return "A stream ended without `[DONE]`, unlike the ones before it.", "no [DONE]"
    return None

def reply_limit(body: Json) -> int:
    """The most tokens that a body asks for in each choice, or 0 if it sets no limit."""
    return max(n if isinstance(n := body.get(name), int) else 0 for name in LIMIT_FIELDS)

def choice_count(body: Json) -> int:
    each, prompt = body.get("n"), body.get("prompt")
    prompts = sum(not isinstance(p, int) for p in prompt) if isinstance(prompt, list) else 1
    return max(1, prompts) * max(1, each if isinstance(each, int) else 1)

def with_salt(body: Json, run_id: str, round_number: int) -> Json:
    """Starts each round on an empty cache."""
    return dict(body, cache_salt=f"{run_id}-{round_number}")

def whole_chunk(chunk: Json) -> list[Json]:
    return [chunk]

def read_response_text(choice: Choice, event: Json) -> object:
    kind, delta = event.get("type"), event.get("delta") or ""
    if kind in ("response.output_text.delta", "response.refusal.delta"):
        choice.text += delta
    elif kind in ("response.reasoning_text.delta", "response.reasoning_summary_text.delta"):
        choice.reasoning += delta
    response = event.get("response") or event
    if response.get("status") not in ENDINGS or "output" not in response:
        return delta
    text = text_of_items(response["output"] or [], "message")
    if kind is None:
        choice.text, choice.reasoning = text, text_of_items(response["output"] or [], "reasoning")
    elif text.strip() != choice.text.strip() and "\ufffd" not in text + choice.text:
        note_quirk(choice, "the final response has other text than its deltas")
    choice.finish_reason, choice.done_marker = ENDINGS[response["status"]], True
    return kind is None and response["output"]

def text_of_items(items: list[Json], kind: str) -> str:
    wanted = (item for item in items if item.get("type") == kind)
    parts = (part for item in wanted for part in item.get("content") or item.get("summary") or [])
    return "".join(part.get("text") or part.get("refusal") or "" for part in parts)

def note_quirk(choice: Choice, words: str) -> None:
    choice.quirks += [words] * (words not in choice.quirks)

def read_response_usage(reply: Reply, event: Json) -> None:
    if usage := (event.get("response") or event).get("usage"):
        reply.prompt_tokens = count_in(usage, "input_tokens")
        reply.completion_tokens = count_in(usage, "output_tokens")
        reply.total_tokens = count_in(usage, "total_tokens")
        reply.cached_tokens = count_in(usage.get("input_tokens_details") or {}, "cached_tokens")
        details = usage.get("output_tokens_details") or {}
        reply.reasoning_tokens = count_in(details, "reasoning_tokens")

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

def is_error(chunk: Json) -> bool:
    named = chunk.get("object") == "error" or str(chunk.get("type")).endswith("error")
    return named or bool(chunk.get("error"))

class Reply:
    def __init__(self, **fields):
        vars(self).update(text="", reasoning="", tool_calls=[], finish_reason=None, malformed=None,
            quirks=[], token_ids=[], status=None, error=None, done_marker=False,
            prompt_tokens=None, completion_tokens=None, total_tokens=None, cached_tokens=None,
            reasoning_tokens=None, chunk_ms=[], other_choices={})
        vars(self).update(fields)

    @property
    def generated(self) -> int:
        """The server's count of tokens. Without it, one token for each chunk is a lower bound."""
        return self.completion_tokens or max(len(self.token_ids), len(self.chunk_ms))

    @property
    def output(self) -> str:
        """The reasoning, the text and the tool calls together."""
        return self.reasoning + self.text + "".join(c.name + c.arguments for c in self.tool_calls)

    @property
    def reasoned(self) -> bool:
        """If so, `max_tokens` proves nothing, as some servers do not count reasoning against it."""
        return bool(self.reasoning or self.reasoning_tokens)

main(partial(find_broken_rule, rules=["stream cut"]),
     traffic=TRAFFIC, rounds=ROUNDS, watched=[],
     model=None, cold_switch="cache_salt", isolate=with_salt, may_refuse=True, prefill_seconds=0,
     endpoints={"/v1/responses": [whole_chunk, read_response_text, read_response_usage]})

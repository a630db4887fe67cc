"""A greedy reply has other logprobs than the same request sent alone.

Run: python3 reproducer.py URL. It exits 1 if the fault shows, 0 if not, 2 if it cannot tell."""
from __future__ import annotations
import asyncio, json, math, os, re, socket, sys, time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http import client
from itertools import zip_longest
from os.path import commonprefix
from types import SimpleNamespace

A = dict(route="/v1/completions", body={"prompt": " a</s>", "stream": True, "max_tokens": 6,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True}, "temperature": 0})
B = dict(route="/v1/completions", body={"prompt": " a", "stream": True, "max_tokens": 6,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True}, "temperature": 0,
    "logprobs": 10})
# The requests start in this order, each once those in its `after` have ended.
TRAFFIC = {
    1: dict(request=A),
    2: dict(request=B),
}
ROUNDS = 95

TINY = 0.0001
LOWEST = -25.0
TOP = 5
ERROR_FIELD = "an error came in an `error:` field, which SSE clients drop"

async def find_shift(server: Server, limit: float, control_first: bool) -> str | None:
    """`limit` is in nats. This server's own rounding stays well below it."""
    async for request, reply, control in watched_replies(server, control_first):
        control = control or await control_for(server, request)
        if not (reply.tokens and control.tokens):
            raise RuntimeError("the server gives no logprobs")
        if (moved := peak_shift(reply, control)) > limit:
            return f"logprobs moved by {moved:.2f}: {reply.output!r:.80} for {control.output!r:.80}"
    return None

async def watched_replies(server: Server, control_first: bool) -> AsyncIterator[Watched]:
    """Yields each watched request, its reply, and its control if that was sent beforehand."""
    controls = [await control_for(server, r) if control_first else None for r in server.watched]
    while replies := await next_round(server):
        for request, reply in replies:
            if request in server.watched and reply.finish_reason:
                yield request, reply, controls[server.watched.index(request)]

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

async def control_for(server: Server, request: Json) -> Reply:
    return expect(await server.send(request, cold=True))

def peak_shift(subject: Reply, reference: Reply, skip: int = 0) -> float:
    return max(shifts(subject, reference, skip), default=0)

def shifts(subject: Reply, reference: Reply, skip: int = 0) -> Iterator[float]:
    for at, there in aligned(subject, reference, skip):
        if pairs := paired(subject, at, reference, there):
            yield shift_of(pairs, (subject.tokens[at], reference.tokens[there]))

def aligned(subject: Reply, reference: Reply, skip: int = 0) -> Iterator[tuple[int, int]]:
    """Yields the positions that follow the same tokens. The reference starts `skip` tokens in."""
    ours, theirs, spelled = covered_text(subject), covered_text(reference), 0
    if subject.output != ours and subject.reasoning != reference.reasoning:
        return
    same = len(commonprefix([ours, theirs]))
    equal = same > 0 and ours.rstrip("\ufffd") == theirs.rstrip("\ufffd")
    for there in range(min(len(subject.tokens) - skip, len(reference.tokens))):
        token, other = subject.tokens[there + skip], reference.tokens[there]
        spelled += max(len(token), len(other))
        if token != other and not skip and (same > spelled or equal):
            return  # The text goes on alike, so one list has lost an entry to a parser.
        ids = subject.token_ids[there + skip :][:1], reference.token_ids[there:][:1]
        if token == other and not (is_plain(token) or ids[0] == ids[1] != []):
            return  # They may be two different tokens, or one list may have lost an entry here.
        yield there + skip, there
        if token != other:
            return

def covered_text(reply: Reply) -> str:
    """The output that the logprobs cover. Some servers give none for the reasoning."""
    with_reasoning = reply.reasoning.strip()[:12] in "".join(reply.tokens[:32])
    return reply.output if with_reasoning else reply.text

def is_plain(token: str) -> bool:
    """Parts of characters and special tokens are all spelled alike, so they cannot be matched."""
    return bool(token) and "\ufffd" not in token

def paired(subject: Reply, at: int, reference: Reply, there: int) -> dict[str, tuple[float, float]]:
    """Each listed token's logprob in both replies. One that is unlisted is at most the ceiling."""
    ours, theirs = top_logprobs_at(subject, at), top_logprobs_at(reference, there)
    our_most, their_most, pairs = ceiling(subject, at), ceiling(reference, there), {}
    for token in sorted(filter(is_plain, {*ours, *theirs})) if ours and theirs else ():
        q = ours[token] if token in ours else min(our_most, theirs[token])
        p = theirs[token] if token in theirs else min(their_most, q)
        pairs[token] = min(0, q), min(0, p)
    return {token: pair for token, pair in pairs.items() if max(pair) > LOWEST}

def top_logprobs_at(reply: Reply, at: int) -> TopLogprobs:
    """It is empty where the server gave none, as llama.cpp does for draft tokens."""
    top, value = reply.top[at], reply.logprobs[at]
    return {} if value is None or (value == 0 and not top) else {**top, reply.tokens[at]: value}

def ceiling(reply: Reply, at: int) -> float:
    """The highest logprob that a token can have if it is not listed at this position."""
    listed = sorted(reply.top[at].values())
    listed_mass = sum(math.exp(min(0, value)) for value in top_logprobs_at(reply, at).values())
    rest = math.log(max(TINY, 1 - listed_mass))
    # The lowest may be the drawn token, which some servers list whatever its rank.
    drawn_last = len(listed) > 1 and listed[0] == reply.logprobs[at]
    return min(rest, listed[drawn_last]) if listed else rest

def shift_of(pairs: dict[str, tuple[float, float]], drawn: tuple[str, str]) -> float:
    """The root mean square change. The largest is left out: two tokens may be spelled alike."""
    moved = {token: abs(max(q, LOWEST) - max(p, LOWEST)) for token, (q, p) in pairs.items()}
    changes = [(token not in drawn, change) for token, change in moved.items()]
    if len(changes) >= TOP:
        changes.remove(max(changes))
    return math.sqrt(sum(change**2 for _, change in changes) / len(changes))

def with_salt(body: Json, run_id: str, round_number: int) -> Json:
    """Starts each round on an empty cache."""
    return dict(body, cache_salt=f"{run_id}-{round_number}")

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

def note_quirk(choice: Choice, words: str) -> None:
    choice.quirks += [words] * (words not in choice.quirks)

def finite(logprob: float | None) -> float | None:
    usable = logprob is not None and -math.inf < logprob < 500  # A larger one would overflow.
    return round(max(logprob or 0.0, -1e9), 5) if usable else None

def has_other_bytes(token: object, data: object) -> bool:
    """Only a plain word is judged, since servers spell spaces and parts of characters variously."""
    word = token.strip() if isinstance(token, str) else ""
    if not (word.isascii() and word.isalnum() and isinstance(data, list) and data):
        return False
    return any(byte not in data for byte in word.encode())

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
            declined=False, quirks=[], token_ids=[], tokens=[], logprobs=[], top=[], wide_bytes=[],
            status=None, error=None, done_marker=False, chunk_ms=[], other_choices={})
        vars(self).update(fields)

    @property
    def output(self) -> str:
        """The reasoning, the text and the tool calls together."""
        return self.reasoning + self.text + "".join(c.name + c.arguments for c in self.tool_calls)

main(partial(find_shift, limit=0.64, control_first=True),
     traffic=TRAFFIC, rounds=ROUNDS, watched=[B],
     model=None, cold_switch="cache_salt", isolate=with_salt, may_refuse=False, prefill_seconds=0,
     endpoints={"/v1/completions": [choices_in, read_text, read_logprobs]})

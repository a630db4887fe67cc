"""A healthy server with the whole API, down to the bytes on the wire, and a fake transport to it.

A test gives it a fault by overriding `understand`, which sees each body, or `emit`, which sees the
JSON that is about to be sent.
"""

import asyncio
import json
import math
import zlib
from functools import cache
from random import Random

from repro.client import endpoints
from repro.client.reading import ReplyReader, error_message
from repro.core.refusals import classify
from repro.core.reply import Outcome
from repro.core.request import CHAT, COMPLETIONS, EMBEDDINGS, MESSAGES, RESPONSES

WORDS = [f" {a}{b}" for a in ("ba", "do", "fi", "ku") for b in ("n", "re", "sh")]
CONTEXT, BLOCK, SLOTS, SECONDS_A_TOKEN = 1024, 16, 4, 0.01


class RefusalError(Exception):
    def __init__(self, status, message):
        self.status, self.body = status, json.dumps({"error": {"message": message}}).encode()


@cache
def logits_after(state):
    rng = Random(state)
    return {word: rng.expovariate(1) for word in WORDS}


def example_of(schema, root, depth=0):
    if "$ref" in schema:
        return example_of(root["$defs"][schema["$ref"].rpartition("/")[2]], root, depth)
    if options := schema.get("anyOf"):
        return example_of(options[0], root, depth)
    if "enum" in schema or "const" in schema:
        return schema.get("enum", [schema.get("const")])[0]
    if schema.get("pattern", "^[A-C]").partition("{")[0] != "^[A-C]":
        raise KeyError("pattern")
    if schema["type"] == "object":
        return {name: example_of(schema["properties"][name], root) for name in schema["required"]}
    if schema["type"] == "array":
        return [example_of(schema["items"], root)] * schema.get("minItems", 0)
    if schema["type"] == "integer":
        return schema.get("minimum", min(3, schema.get("maximum", 3)))
    return {"string": "AB-1", "boolean": True, "null": None}[schema["type"]]


def text_of(content):
    parts = content if isinstance(content, list) else [{"text": content or ""}]
    return " ".join(
        part.get("text") or f"image {zlib.crc32(str(part).encode())} of four tokens"
        for part in parts
    )


class ApiServer:
    """One word is one token. Its model never stops by itself, except after JSON or a tool call."""

    def __init__(self):
        self.cache, self.rng, self.running = set(), Random(0), []

    def understand(self, route, body):
        return body

    def emit(self, route, body, document):
        return document

    def cache_key(self, body):
        return body["model"], body.get("cache_salt")

    def frees_its_slot(self, body):
        return True

    def seconds_a_token(self, body):
        return SECONDS_A_TOKEN

    def frame(self, document):
        return f"data: {json.dumps(document)}\n\n"

    def delay(self, at, count):
        """The number of tokens that are generated before chunk `at` of `count` is sent."""
        return at + 1

    def pages(self):
        models = [
            {"id": "m", "max_model_len": CONTEXT, "owned_by": "vllm"},
            {"id": "tuned", "parent": "m"},
        ]
        return {"/v1/models": {"data": models}}

    def prefill(self, body, text):
        """Returns the model's state, the prompt's tokens and the cached ones."""
        words, key = text.split(), self.cache_key(body)
        if len(words) >= CONTEXT:
            raise RefusalError(400, f"The maximum context length is {CONTEXT} tokens.")
        edges = [(key, *words[:n]) for n in range(BLOCK, len(words), BLOCK)]
        hit = next((e for e in reversed(self.cache_entries(edges)) if e), None)
        self.cache |= {(*edge, body["model"]) for edge in edges}
        computed_with = hit[-1] if hit else body["model"]
        state = zlib.crc32(computed_with.encode())
        for word in words:
            state = zlib.crc32(word.encode(), state)
        return state, len(words), len(hit) - 2 if hit else 0

    def cache_entries(self, edges):
        return [
            next((e for m in ("m", "tuned") if (e := (*edge, m)) in self.cache), None)
            for edge in edges
        ]

    def draw(self, body, logits, said, rng):
        scores = {
            word: value
            + body.get("logit_bias", {}).get(str(WORDS.index(word) + 66), 0)
            - body.get("frequency_penalty", 0) * said.count(word)
            - (body.get("presence_penalty", 0) + body.get("repetition_penalty", 1) - 1)
            * (word in said)
            for word, value in logits.items()
        }
        narrow = body.get("top_k") == 1 or body.get("top_p", 1) < 0.01 or body.get("min_p") == 1
        if temperature := 0 if narrow else body.get("temperature", 1):
            scores = {w: v / temperature - math.log(rng.expovariate(1)) for w, v in scores.items()}
        return max(scores, key=scores.get)

    def generate(self, body, state, limit, number):
        """Returns the pieces of one choice, each with its logprobs, and its finish reason."""
        rng = Random(body["seed"] + number) if "seed" in body else self.rng
        said, pieces = [], []
        stops = [body["stop"]] if isinstance(body.get("stop"), str) else body.get("stop", [])
        while len(said) < limit:
            logits = logits_after(state)
            said.append(word := self.draw(body, logits, said, rng))
            total = math.log(sum(map(math.exp, logits.values())))
            pieces.append([word, word, {w: v - total for w, v in logits.items()}])
            state = zlib.crc32(word.strip().encode(), state)
            if found := [at for stop in stops if (at := "".join(said).find(stop)) >= 0]:
                left = min(found)
                for piece in pieces:
                    piece[0], left = piece[0][:left], max(0, left - len(piece[0]))
                return pieces, "stop"
            if WORDS.index(word) + 66 in body.get("stop_token_ids", ()):
                return pieces, "stop"
        return pieces, "length"

    def constrained(self, body):
        """The JSON that the request's format calls for, if it has one."""
        shape = body.get("response_format") or {}
        schema = shape.get("json_schema", {}).get("schema")
        try:
            return shape and json.dumps(example_of(schema, schema) if schema else {"ok": True})
        except (KeyError, IndexError) as error:
            raise RefusalError(400, "The schema cannot be compiled.") from error

    def calls(self, body):
        names = [tool["function"]["name"] for tool in body.get("tools", ())]
        choice, asked = body.get("tool_choice", "auto"), text_of(body["messages"][-1]["content"])
        if isinstance(choice, dict) or choice == "required":
            names = [choice["function"]["name"]] if isinstance(choice, dict) else names[:1]
        elif choice == "auto" and "Open" in asked:
            names = names[:1] * (
                2 if "both" in asked and body.get("parallel_tool_calls", True) else 1
            )
        else:
            names = []
        arguments = {"set_mode": '{"mode": "on"}'}
        return [
            {
                "index": at,
                "id": f"call{at}",
                "function": {"name": name, "arguments": arguments.get(name, "{}")},
            }
            for at, name in enumerate(names)
        ]

    def complete(self, body):
        """Returns the deltas of a chat or a raw completion, and its usage."""
        chat, prompt = "messages" in body, body.get("prompt")
        if chat:
            turns = (f"{m['role']} {text_of(m['content'])}" for m in body["messages"])
            prompts = [" ".join([json.dumps(body.get("tools", "")), *turns])]
        elif isinstance(prompt, list):
            prompts = prompt if isinstance(prompt[0], str) else [" ".join(map(str, prompt))]
        else:
            prompts = [prompt]
        deltas, usage = [], dict.fromkeys(("prompt_tokens", "completion_tokens"), 0)
        for index, text in enumerate(text for text in prompts for _ in range(body.get("n", 1))):
            state, length, cached = self.prefill(body, text)
            limit = min(
                body.get("max_completion_tokens") or body.get("max_tokens", 16), CONTEXT - length
            )
            pieces, reason = self.generate(body, state, limit, index)
            if wanted := self.constrained(body):
                whole = [
                    [wanted[at : at + 4], wanted[at : at + 4], None]
                    for at in range(0, len(wanted), 4)
                ]
                pieces, reason = whole[:limit], "length" if len(whole) > limit else "stop"
                if body.get("stop"):
                    raise RefusalError(400, "`stop` is not supported with a format.")
            said = [{"content": text}] * bool(body.get("echo"))
            said += [self.delta(body, *piece) for piece in pieces]
            if chat and limit > 8 and (calls := self.calls(body)):
                said, reason = [{"tool_calls": [call]} for call in calls], "tool_calls"
            deltas += [{"index": index, **each} for each in (*said, {"finish_reason": reason})]
            usage["prompt_tokens"] += length * (index % body.get("n", 1) == 0)
            usage["completion_tokens"] += len(pieces)
        usage["total_tokens"] = sum(usage.values())
        return deltas, usage | {"prompt_tokens_details": {"cached_tokens": cached}}

    def delta(self, body, text, token, logprobs):
        if not body.get("logprobs"):
            return {"content": text}
        logprobs = logprobs or {token: -0.01, "other": -5}
        ranked = sorted(logprobs, key=logprobs.get, reverse=True)[
            : body.get("top_logprobs", body["logprobs"])
        ]
        top = [{"token": word, "logprob": logprobs[word]} for word in ranked]
        entry = {"token": token, "bytes": list(token.encode()), "logprob": logprobs[token]}
        return {"content": text, "logprobs": [entry | {"top_logprobs": top}]}

    def as_choice(self, index, deltas, key):
        said = {
            "content": "".join(each.get("content", "") for each in deltas),
            "tool_calls": [call for each in deltas for call in each.get("tool_calls", ())],
        }
        entries = [entry for each in deltas for entry in each.get("logprobs", ())]
        choice = {"index": index, "finish_reason": deltas[-1].get("finish_reason")}
        return choice | {
            "logprobs": {"content": entries},
            key: said["content"] if key == "text" else said,
        }

    def openai(self, body):
        deltas, usage = self.complete(body)
        key = "text" if "prompt" in body else "delta" if body.get("stream") else "message"
        if body.get("stream"):
            chunks = [{"choices": [self.as_choice(each["index"], [each], key)]} for each in deltas]
            return [*chunks, {"choices": [], "usage": usage}]
        indices = sorted({each["index"] for each in deltas})
        groups = {index: [each for each in deltas if each["index"] == index] for index in indices}
        return [
            {"choices": [self.as_choice(*each, key) for each in groups.items()], "usage": usage}
        ]

    def as_chat(self, body, messages, limit):
        """The other endpoints take text only."""
        if body.keys() & {"tools", "text", "system"} or not all("role" in m for m in messages):
            raise RefusalError(400, "Only plain text is supported here.")
        shared = {k: body[k] for k in ("model", "temperature", "top_p", "cache_salt") if k in body}
        stop = {"stop": body["stop_sequences"]} if "stop_sequences" in body else {}
        deltas, usage = self.complete({"messages": messages, "max_tokens": limit, **shared, **stop})
        counts = {
            "input_tokens": usage["prompt_tokens"],
            "output_tokens": usage["completion_tokens"],
        }
        return [each["content"] for each in deltas[:-1]], deltas[-1]["finish_reason"], counts

    def responses(self, body):
        texts, reason, usage = self.as_chat(body, body["input"], body["max_output_tokens"])
        item = {"type": "message", "content": [{"type": "output_text", "text": "".join(texts)}]}
        status = "incomplete" if reason == "length" else "completed"
        response = {"object": "response", "status": status, "output": [item], "usage": usage}
        deltas = [{"type": "response.output_text.delta", "delta": text} for text in texts]
        events = [*deltas, {"type": f"response.{status}", "response": response}]
        return events if body.get("stream") else [response]

    def messages(self, body):
        texts, reason, usage = self.as_chat(body, body["messages"], body["max_tokens"])
        end = {"stop_reason": "max_tokens" if reason == "length" else "stop_sequence"}
        if not body.get("stream"):
            content = [{"type": "text", "text": "".join(texts)}]
            return [{"type": "message", "content": content, "usage": usage, **end}]
        return [
            {"type": "message_start", "message": {"usage": usage | {"output_tokens": 1}}},
            *(
                {"type": "content_block_delta", "index": 1, "delta": {"text": text}}
                for text in texts
            ),
            {
                "type": "message_delta",
                "delta": end,
                "usage": {"output_tokens": usage["output_tokens"]},
            },
            {"type": "message_stop"},
        ]

    def embeddings(self, body):
        texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
        vectors = ([Random(f"{text}{n}").gauss(0, 1) for n in range(8)] for text in texts)
        return [{"data": [{"index": at, "embedding": each} for at, each in enumerate(vectors)]}]

    def respond(self, route, body):
        """Returns the pieces of the response's body, each with the seconds until it is sent."""
        routes = {CHAT: self.openai, COMPLETIONS: self.openai, RESPONSES: self.responses}
        routes |= {MESSAGES: self.messages, EMBEDDINGS: self.embeddings}
        if route not in routes:
            raise RefusalError(404, "There is no such route.")
        understood = self.understand(route, {k: v for k, v in body.items() if v is not None})
        if not (
            understood.get("n", 1)
            and all(understood.get("stop", [1]))
            and understood.get("prompt", 1)
        ):
            raise RefusalError(400, "That makes no sense.")
        documents = [self.emit(route, body, each) for each in routes[route](understood)]
        documents, step = list(filter(None, documents)), self.seconds_a_token(body)
        if not body.get("stream"):
            tokens = documents[0].get("usage", {}).get("completion_tokens", 1)
            return [(step * tokens, json.dumps(documents[0]).encode())]
        frames = [
            *map(self.frame, documents),
            *["data: [DONE]\n\n"] * (route in (CHAT, COMPLETIONS)),
        ]
        return [(step * self.delay(at, len(frames)), f.encode()) for at, f in enumerate(frames)]


class WireTransport:
    """It takes the client's place, and reads the server's bytes with the client's own reader."""

    url = "http://localhost:1"

    def __init__(self, server, loop):
        self.server, self.loop, self.slots = server, loop, asyncio.Semaphore(SLOTS)

    async def get(self, route, timeout=None):
        return 404, ""

    async def get_json(self, route, timeout=None):
        return self.server.pages().get(route)

    async def send(self, route, body, reply, chunks=None, bounded=True):
        reader, began, left = ReplyReader(endpoints.for_route(route), reply), self.loop.time(), 0
        await self.slots.acquire()
        self.server.running.append(body)
        try:
            await asyncio.sleep(0.001)  # Requests that arrive together share a batch.
            pieces, admitted = self.server.respond(route, body), self.loop.time()
            reply.status, left = 200, pieces[-1][0]
            for seconds, data in pieces:
                if chunks or seconds in (pieces[0][0], left):  # Few timers keep the tests quick.
                    await asyncio.sleep(admitted + seconds - self.loop.time())
                reader.feed(data, round(1000 * (admitted + seconds - began)))
                if chunks and len(reply.chunk_ms) >= chunks and not reply.finish_reason:
                    return
            reader.finish(round(1000 * (self.loop.time() - began)))
            reply.outcome, left = reply.outcome if reply.error else Outcome.COMPLETED, 0
        except RefusalError as refusal:
            reply.status, reply.error = refusal.status, error_message(refusal.body)
            reply.outcome = classify(reply.status, reply.error)
        finally:
            self.server.running.remove(body)
            self.loop.call_later(
                0 if self.server.frees_its_slot(body) else left, self.slots.release
            )

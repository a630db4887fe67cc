"""The HTTP client and the main function of every reproducer, which copies them as source.

It uses only the standard library of Python 3.8.
"""

import asyncio
import json
import os
import re
import socket
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http import client
from types import SimpleNamespace
from typing import Any

from repro.client.reading import ERROR_FIELD, is_error
from repro.core.reply import Reply
from repro.core.request import Json


class ScriptServer(SimpleNamespace):
    url, round, heard, run_id = sys.argv[-1], 0, time.monotonic(), os.urandom(8).hex()
    threads = ThreadPoolExecutor(9999)  # Each request in flight takes one.
    endings = {socket.timeout: "cancelled", ConnectionRefusedError: "unreachable"}  # noqa: RUF012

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
        reply: Any = Reply(outcome="completed")  # type: ignore[arg-type]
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
                reply.outcome, reply.error = self.endings.get(type(error), "broken"), repr(error)  # type: ignore[arg-type]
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

    async def page(self, route: str) -> tuple[int, str]:
        try:
            with call(route) as response:
                return response.status, response.read().decode()
        except (OSError, client.HTTPException):
            return 0, ""


def json_variable(name: str) -> Any:
    return json.loads(os.getenv(name, "{}"))


def call(route: str, body: Json | None = None, timeout: float = 3600) -> client.HTTPResponse:
    tls, host, root = re.findall(r"(?:http(s)?://)?([^/]+)(.*?)(?:/v1)?/*$", sys.argv[1])[0]
    login = {"Authorization": f"Bearer {key}"} if (key := os.getenv("REPRO_API_KEY")) else {}
    headers = {"Content-Type": "application/json", **login, **json_variable("REPRO_HEADERS")}
    link = (client.HTTPSConnection if tls else client.HTTPConnection)(host, timeout=timeout)
    link.request("POST" if body else "GET", root + route, body and json.dumps(body), headers)  # type: ignore[arg-type]
    return link.getresponse()


def main(detector: Callable[[Any], Any], model: str | None, **settings: Any) -> None:
    try:
        model = os.getenv("REPRO_MODEL") or model or json.load(call("/v1/models"))["data"][0]["id"]
        fault = asyncio.run(detector(ScriptServer(model=model, **settings)))
    except Exception as error:
        print(f"{__doc__}\nCannot tell: {error!a}", flush=True)
        os._exit(2)
    print(f"FAULT: {ascii(fault)[1:-1]}" if fault else "The fault did not show.", flush=True)
    os._exit(1 if fault else 0)  # A thread may still be waiting for a server that hangs.


def with_salt(body: Json, run_id: str, round_number: int) -> Json:
    """Starts each round on an empty cache."""
    return dict(body, cache_salt=f"{run_id}-{round_number}")


def with_first_word(body: Json, run_id: str, _: int) -> Json:
    """Opens the prompt with a number that the server's cache has not seen in an earlier run."""
    mark, first = f"{100_000 + int(run_id, 16) % 900_000}. ", (body.get("messages") or [{}])[0]
    if isinstance(first.get("content"), str):
        return dict(
            body, messages=[dict(first, content=mark + first["content"]), *body["messages"][1:]]
        )
    prompt = body.get("prompt")
    if isinstance(prompt, list) and isinstance(prompt[0], str):
        return dict(body, prompt=[mark + prompt[0], *prompt[1:]])
    return dict(body, prompt=mark + prompt) if isinstance(prompt, str) else body


ISOLATIONS = {"salt": with_salt, "mark": with_first_word}

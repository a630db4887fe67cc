"""A server with one fault that has an exact trigger: trigger_server.py PORT MODE [FLAGS].

Standard library only, so that it boots at once.
"""

import contextlib
import json
import os
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HOSTILE = (
    "<script>alert(1)</script><img src=//example.invalid/x> ```\n# Heading ```` '''\"\"\" \\ "
    "\x1b[31m\x1b]0;title\x07 \u202e{{ 7*7 }} [a](http://example.invalid) @someone | /home/login/x"
)
KEY = "s3cret-key-of-the-test"
# Only a hunt's mutants send these fields.
UNUSUAL = {"suffix", "best_of", "prompt_logprobs", "truncate_prompt_tokens", "skip_special_tokens"}
port, mode, *flags = sys.argv[1:] if __name__ == "__main__" else (0, "")
seen, lock = {"tokens": 0, "open": 0, "prompts": []}, threading.Lock()


def die(words):
    print(f"Traceback (most recent call last):\n  File \"/home/login/srv.py\", line 7, in step\nAssertionError: {words}", flush=True)  # fmt: skip
    os._exit(1)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        found = self.path == "/v1/models"
        self.answer(200 if found else 404, {"data": [{"id": "mock", "max_model_len": 4000}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = json.dumps([body.get("messages"), body.get("tools")])
        if "--key" in flags and self.headers["Authorization"] != f"Bearer {KEY}":
            return self.answer(401, {"error": "No key."})
        if "messages" not in body or len(prompt) >= (500 if "--small" in flags else 16_000):
            return self.answer(400, {"error": "The maximum context length is 4000 tokens."})
        count = min(body.get("max_tokens", 60), 60)
        with lock:
            seen["tokens"] += count
            seen["open"] += 1
        try:
            time.sleep(0.03 * (mode in ("crowd", "hang")))
            if error := self.strike(body, prompt):
                return self.answer(500, {"error": {"message": error}})
            with contextlib.suppress(OSError):
                self.reply(body, count, len(prompt) // 4)
        finally:
            with lock:
                seen["open"] -= 1
        return None

    def strike(self, body, prompt):
        """Dies, or returns the error to fail with."""
        said = [message.get("content") or "" for message in body["messages"]]
        if mode == "tokens" and seen["tokens"] > 3000:
            die("the pool is used up")
        if mode == "leaky":
            seen["prompts"].insert(0, os.urandom(1 << 18))
        if mode == "tool result" and any(m["role"] == "tool" for m in body["messages"]):
            die("a tool result has no call")
        if mode == "two bugs" and len(said[-1]) < 30:
            die("the prompt is too short")
        if mode == "two bugs" and len(said[-1]) > 1000:
            die("the prompt is too long")
        if mode == "hunted" and "logit_bias" in body:
            die("the bias has no table")
        if mode == "hunted" and UNUSUAL & body.keys():
            die("that field was never finished")
        if (
            mode in ("repeat", "hunted")
            and "--enable-reuse" in flags
            and seen["prompts"][-1:] == [said]
        ):
            die("the slot cannot be rolled back")
        seen["prompts"].append(said)
        if mode == "hostile" and "invoice" in prompt and len(prompt) > 700:
            print(HOSTILE, flush=True)
            return f"Cannot parse {HOSTILE}"
        if mode == "poison" and "example.invalid" in prompt and "alert(1)" in prompt:
            return "The template failed."
        if mode == "crowd" and seen["open"] >= 6:
            return f"No room for row {seen['open']}."
        while mode == "hang" and seen["open"] >= 3:
            time.sleep(0.05)
        return None

    def reply(self, body, count, prompt):
        usage, words = {"prompt_tokens": prompt, "completion_tokens": count}, range(count)
        if not body.get("stream"):
            choice = {"message": {"content": "".join(f" word{n}" for n in words)}}
            return self.answer(
                200, {"choices": [choice | {"finish_reason": "length"}], "usage": usage}
            )
        chunks = [{"choices": [{"delta": {"content": f" word{n}"}}]} for n in words]
        chunks.append({"choices": [{"delta": {}, "finish_reason": "length"}], "usage": usage})
        lines = [*map(json.dumps, chunks), "[DONE]"]
        if count > 40:
            lines = {
                "cut": lines[:9],
                "garbled": [*lines[:9], '{"choices": [{"del', *lines[9:]],
                "no done": lines[:-1],
                "no finish": [*lines[:-2], "[DONE]"],
                "late text": [*lines[:-1], lines[0], "[DONE]"],
                "abort": [line.replace('"length"', '"abort"') for line in lines],
                "overrun": [line.replace('ion_tokens": ', 'ion_tokens": 9') for line in lines],
            }.get(mode, lines)
        return self.answer(200, "".join(f"data: {line}\n\n" for line in lines))

    def answer(self, status, value):
        data = (value if isinstance(value, str) else json.dumps(value)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


if __name__ == "__main__":
    if "--broken" in flags:
        sys.exit("Error: there is no flag --broken.")
    ThreadingHTTPServer.request_queue_size = 256
    ThreadingHTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()

"""A simulated server behind a fake transport, on which the real executor runs in virtual time.

`Server` is healthy. A test overrides one method to give it a fault or a habit.
"""

import asyncio
import json
import math
import weakref
import zlib
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from random import Random

from repro.analysis.check_runner import CheckRunner
from repro.analysis.privacy import Redactor
from repro.core.events import Closing, ProfileLearned, Ready, Sample
from repro.core.options import Options
from repro.core.profile import Profile
from repro.core.record import RunInfo
from repro.core.reply import Outcome, Reply
from repro.core.request import Request
from repro.runner.executor import Executor
from repro.runner.recorder import Recorder
from repro.runner.sessions import SessionDriver, SessionState
from repro.runner.tasks import end_task, gather
from repro.runner.traffic_source import Controls
from repro.workloads import cancel, churn, feature_table, protocol, revisit, sweep
from repro.workloads.features import by_name
from repro.workloads.kit import probes
from repro.workloads.plan import Plan
from repro.workloads.text import codewords
from tests.support.virtual_time import VirtualLoop

WORDS = [f" {a}{b}" for a in ("ba", "do", "fi", "ku", "le", "mo") for b in ("n", "ra", "sh", "vet")]
END = "<|end|>"
NOT_PARAMS = ("model", "messages", "prompt", "max_tokens", "stream", "logprobs", "cache_salt")
SERIES = {
    "drafted": "spec_decode_num_draft_tokens_total",
    "accepted": "spec_decode_num_accepted_tokens_total",
    "kv_usage": "kv_cache_usage_perc",
}
GATHER_SECONDS = 0.0005  # Requests that arrive within this time of each other share a batch.
WORKLOADS = {
    "revisit": revisit,
    "churn": churn,
    "cancel": cancel,
    "protocol": protocol,
    "sweep": sweep,
}


@dataclass
class Call:
    request: object
    number: int
    company: int
    prompt: int
    cached: int
    on_generated: bool  # The hit reaches into an earlier reply.


def roll(state, word):
    return zlib.crc32(word.strip().encode(), state)


@cache
def logits_after(state):
    rng = Random(state)
    return {token: 2 * rng.expovariate(1) for token in rng.sample(WORDS, 10)}


def request_of(body):
    """What the simulated server understands of a body."""
    params = {name: value for name, value in body.items() if name not in NOT_PARAMS}
    said = json.dumps([body.get("messages"), body.get("prompt")])
    word = (codewords.CODE_WORD.findall(said) or [""])[0]
    return Request(
        messages=body.get("messages", []),
        prompt=body.get("prompt"),
        max_tokens=body["max_tokens"],
        params=params,
        stream=body.get("stream", False),
        logprobs=int(body.get("logprobs", 0)),
        code_word=word,
        expect=word if codewords.QUESTION in said else "",
    )


class Server:
    """One word is one token, and the odds of the next are a function of all before it."""

    block, logprobs, counts_hits, has_switch, honours_seeds = 16, 10, True, True, True

    quantization = None  # As the server states it.
    others_gpu_load = 0  # Of a card in its host that it does not use.

    def __init__(self):
        self.caches, self.rng, self.now = defaultdict(dict), Random(0), 0.0
        self.requests = self.cancels = 0
        self.counters = {"generated_tokens": 0, "drafted": 0, "accepted": 0}

    def noise(self, call, position):
        return 0

    def logits(self, call, state, said, word):
        odds = dict(logits_after(state))
        if word:
            odds[END if said else word] = max(odds.values()) + 10
        return odds

    def acceptance(self, call):
        return 0.75

    def seconds_a_token(self, call):
        return 0.01

    def gauges(self):
        return {"kv_usage": 0, "running": 0}

    def memory(self):
        """In use, and allocated."""
        return 500, 900

    def gpu_memory(self):
        return 70_000

    def gpu_load(self):
        return 5

    def hit(self, length):
        return length

    def tamper(self, call, reply):
        pass

    def draw(self, call, odds, position):
        params = call.request.params
        if not params.get("temperature"):
            return max(odds, key=odds.get)
        rng = Random(f"{params['seed']}/{position}") if self.honours_seeds else self.rng
        return max(
            odds, key=lambda t: odds[t] / params["temperature"] - math.log(rng.expovariate(1))
        )

    def metrics_page(self):
        readings = self.counters | self.gauges()
        return "".join(
            f"vllm:{series} {readings.get(name, 0)}\n" for name, series in SERIES.items()
        )

    def answer(self, body, company):
        request, cache = request_of(body), self.caches[self.has_switch and body.get("cache_salt")]
        self.requests += 1
        if "response_format" in body:
            return Reply(outcome=Outcome.REFUSED, status=400, error="No formats here.")
        text = request.prompt or " ".join(f"{m['role']} {m['content']}" for m in request.messages)
        states, self.words = [0], [f" {word}" for word in text.split()]
        for word in self.words:
            states.append(roll(states[-1], word))
        prompt = len(states) - 1
        edges = [n for n in range(self.block, prompt, self.block) if states[n] in cache]
        cached = self.hit(max(edges, default=0))
        on_generated = bool(cached) and cache.get(states[cached], False)
        call = Call(request, self.requests, company, prompt, cached, on_generated)
        asked = text.endswith(codewords.QUESTION) and codewords.CODE_WORD.search(text)
        reply = self.generate(call, states, asked and f" {asked[0]}")
        for at in range(self.block, len(states), self.block):
            cache.setdefault(states[at], at > prompt)
        self.tamper(call, reply)
        return reply

    def generate(self, call, states, word):
        request, said = call.request, []
        reply = Reply(
            outcome=Outcome.COMPLETED, status=200, finish_reason="length", done_marker=True
        )
        for position in range(request.max_tokens):
            odds, sigma = self.logits(call, states[-1], said, word), self.noise(call, position)
            odds = {t: v + (sigma and self.rng.gauss(0, sigma)) for t, v in odds.items()}
            if (token := self.draw(call, odds, position)) == END:
                reply.finish_reason = "stop"
                break
            said.append(token)
            self.words.append(token)
            states.append(roll(states[-1], token))
            if request.logprobs:
                total = math.log(sum(map(math.exp, odds.values())))
                reply.tokens.append(token)
                reply.logprobs.append(odds[token] - total)
                reply.top.append({t: v - total for t, v in odds.items()})
        reply.text, reply.completion_tokens = "".join(said), len(said)
        stops = request.params.get("stop", [])
        for stop in [stops] if isinstance(stops, str) else stops:
            reply.text, found, _ = reply.text.partition(stop)
            reply.finish_reason = "stop" if found else reply.finish_reason
        reply.prompt_tokens, reply.cached_tokens = (
            call.prompt,
            call.cached if self.counts_hits else None,
        )
        reply.chunk_ms = [
            round(1000 * self.seconds_a_token(call) * (n + 1)) for n in range(len(said))
        ]
        self.counters["generated_tokens"] += len(said)
        self.counters["drafted"] += len(said)
        self.counters["accepted"] += len(said) * self.acceptance(call)
        return reply


class FakeTransport:
    url = "http://localhost:1"

    def __init__(self, server, loop):
        self.server, self.loop, self.open, self.bodies = server, loop, 0, []

    async def send(self, route, body, reply, chunks=None, bounded=True):
        self.open += 1
        self.bodies.append(body)
        try:
            await asyncio.sleep(GATHER_SECONDS)
            self.server.now, began = self.loop.time(), self.loop.time()
            answer = self.server.answer(body, self.open)
            for ms in dict.fromkeys([*answer.chunk_ms[:1], *answer.chunk_ms[:chunks][-1:]]):
                await asyncio.sleep(began + ms / 1000 - self.loop.time())
                reply.chunk_ms = [each for each in answer.chunk_ms if each <= ms]
            if not chunks or chunks > len(answer.chunk_ms):
                for name in answer.__struct_fields__:
                    setattr(reply, name, getattr(answer, name))
        finally:
            self.open -= 1
            self.server.cancels += reply.outcome is Outcome.CANCELLED

    async def get(self, route, timeout=None):
        return 200, self.server.metrics_page()


def profile_of(server):
    """What a preflight would learn."""
    return Profile(
        dialect="vllm",
        models=["m"],
        raw=True,
        logprobs=server.logprobs,
        raw_logprobs=server.logprobs,
        cold_switch="cache_salt" if server.has_switch else None,
        hits_from="usage" if server.counts_hits else None,
        cache_block=server.block if server.counts_hits else None,
        tokens_per_char=0.25,
        prefill_rate=5000,
        decode_rate=100,
        batch_limit=12,
    )


class Simulation:
    def __init__(self, server, **options):
        self.server, self.items, self.loop = server, [], VirtualLoop()
        weakref.finalize(self, self.loop.close)
        self.profile, self.transport = profile_of(server), FakeTransport(server, self.loop)
        self.info = RunInfo(
            version="0", command="soak", started_at="", origin=0, options=Options(**options)
        )
        self.info.server, self.info.profile = {"quantization": server.quantization}, self.profile
        self.judge = CheckRunner(self.info)
        self.executor = Executor(self.transport, self.loop.clock, self.add, self.profile, {})
        self.executor.read_metrics = self.read_metrics
        self.driver = SessionDriver(self.executor, self.info.options)
        self.controls = Controls(self.judge, self.driver)

    def add(self, item):
        self.server.now = item.t = self.loop.clock()
        self.items.append(item)
        self.judge.feed(item)
        return item

    async def read_metrics(self, with_memory):
        used, allocated = self.server.memory()
        self.add(Sample("process", {"memory_mib": used, "allocated_mib": allocated}))
        self.add(Sample("server_gpus", {"gpu_memory_mib": self.server.gpu_memory()}))
        return self.add(Sample("metrics", self.server.counters | self.server.gauges())).values

    async def watch_gpus(self):
        while True:
            self.add(Sample("gpu", {"utilisation": self.server.gpu_load()}, "0000:3b:00"))
            others = {"utilisation": self.server.others_gpu_load, "used_by_server": 0}
            self.add(Sample("gpu", others, "0000:5e:00"))
            await asyncio.sleep(1)

    def wave(self, sessions):
        async def play():
            watching = asyncio.create_task(self.watch_gpus())
            states = [SessionState("test", each, concurrency=len(sessions)) for each in sessions]
            await gather(self.driver.advance(state, lambda: True) for state in states)
            await self.controls.send_due(lambda: True)
            await end_task(watching)

        self.loop.run_until_complete(play())

    def save(self, folder):
        recorder = Recorder(folder, self.info, Redactor())
        for item in self.items:
            recorder.add(item)
        recorder.close()
        return folder

    def run(self, workloads="revisit,churn,cancel,protocol", waves=10, seed=0):
        """The first `waves` waves of each workload, or as many as it takes to find a fault."""
        self.add(Ready(""))
        self.add(ProfileLearned("", self.profile))
        canaries = probes.canary_round(self.profile, 2048)
        self.wave([probes.sequential([canaries[0]] * 2 + canaries)])
        plan = Plan(seed=str(seed), profile=self.profile, concurrency=4, context=2048)
        for name in (
            ("whole replies", "stop string", "JSON schema") if "protocol" in workloads else ()
        ):
            for wave in feature_table.trial(plan, by_name()[name]):
                self.wave(wave)
        for name in workloads.split(","):
            for number, wave in zip(range(waves), WORKLOADS[name].waves(plan), strict=False):
                if all(finding.kind == "conformance" for finding in self.judge.findings):
                    self.wave(wave)
                if number % 3 == 2:
                    self.wave([probes.sequential(canaries)])
        self.add(Closing(""))
        self.wave([])
        return self

    @property
    def signatures(self):
        return {f"{finding.kind}:{finding.signature}" for finding in self.judge.findings}

    @property
    def results(self):
        return {result.name: result for result in self.judge.results()}

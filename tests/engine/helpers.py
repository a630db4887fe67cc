from itertools import chain
from math import inf
from random import Random

from repro.engine.config import CHECKPOINT, GPU_REPLAY_WINDOW, EngineConfig
from repro.engine.core import Engine
from repro.engine.defects import plant
from repro.engine.sequence import Sampling, Sequence
from repro.engine.stream import DeferredStream
from repro.engine.tokenizer import Tokenizer
from repro.workloads.text import prompts
from repro.workloads.text.templates import fill, filler

TOKENIZER = Tokenizer(CHECKPOINT)
SMALL = {"max_model_len": 2048, "num_blocks": 512, "max_num_seqs": 16, "num_snapshots": 32}
PLAIN = {"speculative_tokens": 0, "async_scheduling": False, "prefix_caching": False}
ROUNDING = 5e-3  # What the order of fp32 sums can do to the logprob of an unlikely token.


def make_engine(defects=(), stream=None, **settings):
    """On a CPU the device runs as late as it may, unless a stream is given."""
    window = {"replay_window": GPU_REPLAY_WINDOW} if settings.get("device") == "cuda" else {}
    config = EngineConfig(**SMALL | window | settings)
    stream = stream or (DeferredStream() if config.device == "cpu" else None)
    return Engine(config, plant(defects), stream)


def chat(text, tools=()):
    return TOKENIZER.encode(TOKENIZER.template.render([{"role": "user", "content": text}], tools))


def questions(count, seed=0):
    """Prompts of mixed lengths that share a beginning."""
    rng = Random(seed)
    shared = filler(rng, 300)

    def question():
        own = filler(rng, rng.randrange(400))
        return chat(f"{shared}{own}\n\n{fill(rng.choice(prompts.QUESTIONS), rng)}")

    return [question() for _ in range(count)]


def run(engine, prompts, **sampling):
    """Each prompt's tokens, with their logprobs if asked for."""
    sequences = [Sequence(list(p), Sampling(**{"max_tokens": 40} | sampling)) for p in prompts]
    outputs = engine.generate(sequences)
    return [[t for o in outputs if o.sequence is s for t in o.tokens] for s in sequences]


def ids(replies):
    return [[token.id for token in reply] for reply in replies]


def gap(replies, reference):
    """The most that any token's logprob differs, or infinity if the tokens do."""
    if ids(replies) != ids(reference):
        return inf
    pairs = zip(chain(*replies), chain(*reference), strict=True)
    return max(
        abs(dict(got.top).get(token, logprob) - logprob)
        for got, wanted in pairs
        for token, logprob in wanted.top
    )


def start(engine, prompt, steps, **sampling):
    """A request that has had this many steps."""
    sequence = Sequence(list(prompt), Sampling(**{"max_tokens": 40} | sampling))
    engine.add(sequence)
    for _ in range(steps):
        engine.step()
    return sequence


def watch(owner, method, look):
    """A list that grows by `look(*arguments)` before each call of the method."""
    original, seen = getattr(owner, method), []

    def watched(*arguments):
        seen.append(look(*arguments))
        return original(*arguments)

    setattr(owner, method, watched)
    return seen


def assert_same_but_for_near_ties(replies, reference):
    """`reference` holds the top two logprobs, which must all but tie where a reply differs."""
    for reply, expected in zip(replies, reference, strict=True):
        for got, wanted in zip(reply, expected, strict=False):
            if got.id != wanted.id:
                (_, first), (runner_up, second) = wanted.top[:2]
                assert got.id == runner_up and first - second < 1e-3
                break
            assert abs(got.logprob - wanted.logprob) < 1e-3
        else:
            assert len(reply) == len(expected)


def assert_nothing_held(engine):
    cache = engine.scheduler.cache
    assert cache.blocks.idle == engine.config.num_blocks - 1
    assert cache.slots.idle == engine.config.num_slots - 1

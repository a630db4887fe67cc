"""Turns a case into sessions for one server, with lengths that fit its cache and its speed."""

from collections.abc import Generator
from random import Random

from msgspec.structs import replace

from repro.core.profile import Profile
from repro.core.reply import Outcome, Reply
from repro.core.request import NEIGHBOUR, OVERLONG, PROBE, Request
from repro.hunt.cases import OWN_TOPIC, Case, Step, waves_of
from repro.hunt.variations import varied
from repro.workloads.features import planning
from repro.workloads.features.feature import Feature
from repro.workloads.kit import probes
from repro.workloads.plan import Plan, Session, Waves
from repro.workloads.text import codewords

# One prompt may take about this long, all prompts of a case this long, and one reply this long.
PREFILL_SECONDS, MOST_PREFILL_SECONDS, REPLY_SECONDS = 4, 24, 1.5
LEAST_PROMPT, LEAST_REPLY = 256, 8  # Even the slowest server gets this many tokens.
TINY = 12  # A raw prompt of fewer tokens has exactly that many, and no code word.
ONE_TOKEN_WORDS = (" the", " and", " for", " to", " of", " in", " a", " is")
TINY_TEXTS = 3  # There are so few of each length, so that each soon has a first run to be held to.
USUAL_BLOCK, LARGE_BOUNDARY = 16, 256
SHORT_OF = 0.75  # Prose takes a prompt this far toward a large boundary, and padding the rest.
# A prompt takes up to half of the context. Of a large one it takes this share, less some tokens for
# its features and its reply.
LONGEST_SHARE, SPARE_TOKENS = 0.75, 2048
TEMPLATE_TOKENS, CHEAP_TOKENS = 64, 40
ASK = "Summarise the text above at length."


def decode_rate(profile: Profile) -> float:
    """The preflight leaves a rate unknown if the replies came too fast, or all at once."""
    return profile.decode_rate or 200


def _prefill_rate(profile: Profile) -> float:
    return profile.prefill_rate or 2000


def estimated_seconds(case: Case, profile: Profile) -> float:
    def seconds(step: Step) -> float:
        far = step.boundary in ("chunk", "context")
        prefill = (step.tokens * (1 + bool(step.boundary))) / _prefill_rate(profile)
        decode = step.reply / decode_rate(profile)
        return min(PREFILL_SECONDS, prefill + far * PREFILL_SECONDS) + min(REPLY_SECONDS, decode)

    return round(sum(seconds(step) * step.copies for step in case), 3)


class Rendering:
    def __init__(self, case: Case, plan: Plan, nonce: int) -> None:
        """The same nonce gives the same texts. A new one keeps the case out of the cache."""
        self._case, self._plan, self._profile, self._nonce = case, plan, plan.profile, nonce
        self._usable = {each.name: each for each in planning.combinable(plan.feature_statuses)}
        prompts = sum(step.copies for step in case)
        seconds = min(PREFILL_SECONDS / prompts**0.5, MOST_PREFILL_SECONDS / prompts)
        self._affordable = max(LEAST_PROMPT, seconds * _prefill_rate(plan.profile))

    def waves(self) -> Waves:
        for wave in waves_of(self._case):
            if len(wave) > 1 and (references := self._references(wave)):
                yield [probes.sequential(references)]
            beside_features = len(wave) > 1 and any(s.features for steps in wave for s in steps)
            clients = [
                self._client(steps, copy, beside_features)
                for steps in wave
                for copy in range(self._copies(max(step.copies for step in steps)))
            ]
            yield clients[: self._plan.at_once(len(clients))]

    def _references(self, wave: list[list[Step]]) -> list[Request]:
        """Cheap requests are first sent alone, so that none has to wait for a control."""
        cheap = (
            step
            for client in wave
            for step in client
            if step.tokens + step.reply <= CHEAP_TOKENS
            and not (
                step.given or step.continues or step.boundary or step.sampled or step.variation
            )
        )
        plain = ((step, self._plain(step, 0, step.tokens, 0)) for step in dict.fromkeys(cheap))
        return [replace(self._finished(*each), cold=True, tag="reference") for each in plain]

    def _copies(self, wanted: int) -> int:
        """On a slow server, many more than a batch would only wait in its queue."""
        return min(wanted, max(4, int(REPLY_SECONDS * decode_rate(self._profile) / 4)))

    def _client(self, steps: list[Step], copy: int, beside_features: bool) -> Session:
        before: tuple[Request, Reply] | None = None
        for step in steps:
            plain = step.given or (before and self._continuation(step, *before))
            plain = plain or (yield from self._at_its_length(step, copy))
            request = replace(
                self._finished(step, plain),
                wait=step.pause_ms / 1000,
                hang_up_chunks=(step.leave_chunks if step.stream else 0) or None,
            )
            if beside_features and request.tag in ("chat", "prose") and not request.features:
                request.tag = NEIGHBOUR
            reply = yield replace(request, hang_up_ms=step.leave_ms or request.hang_up_ms)
            before = (plain, reply) if reply.outcome is Outcome.COMPLETED else None

    def _continuation(self, step: Step, plain: Request, reply: Reply) -> Request | None:
        room = self._plan.context - (reply.prompt_tokens or plain.prompt_estimate) - reply.generated
        if not step.continues or room < 2 * TEMPLATE_TOKENS + step.reply or plain.verbatim:
            return None
        if plain.messages:
            turn = probes.next_turn(plain, reply, ASK)
            return replace(turn, tag="follow_up", expect="", max_tokens=self._reply_tokens(step))
        count = max(1, min(step.continues, reply.generated - 1))
        longer = probes.continuation(self._profile, plain, reply, count, self._reply_tokens(step))
        return longer and replace(longer, tag="extension")

    def _reply_tokens(self, step: Step) -> int:
        affordable = max(LEAST_REPLY, REPLY_SECONDS * decode_rate(self._profile))
        return int(min(step.reply, affordable, self._plan.context / 4))

    def _boundary(self, step: Step) -> int:
        """Returns 0 if the step has none, or if reaching it would take too long."""
        profile = self._profile
        sizes = {
            "block": max(USUAL_BLOCK, profile.cache_block or 0),
            "chunk": profile.prefill_chunk,
            "context": profile.context_limit,
        }
        size = sizes.get(step.boundary) or 0
        return size if size <= min(self._affordable, self._plan.context) else 0

    def _at_its_length(self, step: Step, copy: int) -> Generator[Request, Reply, Request]:
        """Only the server can count tokens, so a prompt is first sent without its padding."""
        context, size = self._plan.context, self._boundary(step)
        room = max(context / 2, LONGEST_SHARE * context - SPARE_TOKENS) - TEMPLATE_TOKENS
        tokens = min(step.tokens, self._affordable, room)
        if size >= LARGE_BOUNDARY:
            tokens = max(tokens - tokens % size, size) - (1 - SHORT_OF) * size - TEMPLATE_TOKENS
        plain = self._plain(step, copy, max(1, tokens), 0)
        if not size:
            return plain
        counted = (yield replace(self._finished(step, plain), cold=True)).prompt_tokens or 0
        padding = (step.offset - counted) % size
        if not counted or counted + padding > context + max(0, step.offset):
            return plain
        padded = self._plain(step, copy, max(1, tokens), padding)
        past = counted + padding + self._finished(step, padded).max_tokens >= context
        return replace(
            padded, tag=OVERLONG if past else "boundary", prompt_estimate=counted + padding
        )

    def _plain(self, step: Step, copy: int, tokens: float, padding: int) -> Request:
        profile, reply = self._profile, self._reply_tokens(step)
        raw = (step.raw and profile.raw) or not profile.chat
        topic = (step.topic, copy * (step.topic == OWN_TOPIC))
        if raw and tokens < TINY and not step.boundary:
            rng = Random(f"{self._nonce % TINY_TEXTS}/{topic}")
            text = "".join(rng.choices(ONE_TOKEN_WORDS, k=int(tokens)))
            return replace(probes.raw(profile, text, "tiny", reply), prompt_estimate=int(tokens))
        rng, own = Random(f"{self._nonce}/{topic}"), min(step.fork, tokens)
        word = codewords.draw(rng)
        parts = (
            codewords.plant(word),
            probes.prose(profile, rng, tokens - own),
            probes.prose(profile, Random(f"{self._nonce}/{topic}/{step.fork}"), own),
        )
        pads = Random(self._nonce).choices(ONE_TOKEN_WORDS, k=padding)
        text = " ".join(filter(None, parts)) + "".join(pads)
        if raw:
            return probes.raw(profile, text, "prose", reply, word)
        if step.recall:
            return probes.ask_code_word(profile, word, text, "recall")
        return probes.chat(profile, f"{text}\n\n{ASK}", "chat", reply, word)

    def _finished(self, step: Step, plain: Request) -> Request:
        """Adds all that the step asks for besides its prompt."""
        request = replace(plain, cold=step.cold)
        if not plain.verbatim:
            request = replace(request, stream=step.stream, logprobs=plain.logprobs * step.logprobs)
        if step.sampled:
            request = probes.with_params(request, {"temperature": 1.0, "seed": self._nonce})
        if not step.given and (features := self._features(step, plain)):
            request = planning.with_features(replace(request, expect=""), features, self._profile)
        elif step.forced and not (step.variation or step.given):
            request = probes.full_length(self._profile, replace(request, expect=""))
        if step.variation and not plain.verbatim:
            request = varied(request, *step.variation)
        overlong = plain.tag == OVERLONG and request.tag != PROBE
        return replace(request, tag=OVERLONG) if overlong else request

    def _features(self, step: Step, plain: Request) -> list[tuple[Feature, int]]:
        """Leaves out those that this server lacks, or that do not fit the request."""
        chosen: list[tuple[Feature, int]] = []
        for name, way in step.features if probes.text_of(plain) else ():
            feature = self._usable.get(name)
            if not feature or isinstance(feature.ways(self._profile), str):
                continue
            fits = feature.raw == (not plain.messages)
            if fits and all(
                feature is not other and feature.goes_with(other) for other, _ in chosen
            ):
                tried = self._plan.feature_statuses[name] != planning.ACCEPTED
                chosen.append((feature, way * tried))
        return chosen

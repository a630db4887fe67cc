"""Chooses the flags of the next boot. An arm is one change to the user's command."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from random import Random
from statistics import fmean

from msgspec.structs import replace

from repro.analysis.faults.listing import is_lasting
from repro.core.options import Options, SetupError
from repro.experiments import arms, switches
from repro.hunt.journal import Boot, Journal
from repro.runner.recorder import redactor
from repro.servers import named

OFF = "no "  # The name of an arm that switches a feature off begins so.
MOST_ARMS, CANDIDATES = 3, 40
BASE_EVERY = 5  # At least one boot in this many has the user's own command, unchanged.
BASE_CASES = 100  # That command gets this many cases before any flag is varied.
RECENT = 4  # The last so many first boots tell what another new configuration will yield.
DOOMED = 0.2  # A configuration with a crash that cannot be avoided is worth this share.


@dataclass(frozen=True)
class Arm:
    name: str  # It has no secret, and a hunt's folder knows the arm by it.
    setting: str  # Two arms of one setting exclude each other.
    text: str = ""  # Its flags or variables. With none, it switches the setting off.


def describe_arms(arms: Sequence[str]) -> str:
    return ", ".join(f"`{arm}`" for arm in arms) or "the server as given"


def _switched(journal: Journal, server: str) -> Iterator[Arm]:
    for feature, switch in named(server).switches.items():
        stated = journal.flags.get(switches.SETTINGS[feature])
        if feature == "cuda-graphs" and not journal.has_gpu:
            continue
        if stated or stated is None:
            yield Arm(OFF + feature, feature)
        elif switch.on:
            yield Arm(switch.on, feature, switch.on)


def _started(journal: Journal) -> set[str]:
    return {name for boot in journal.boots if boot.ready for name in boot.arms}


def _failed(journal: Journal) -> list[Boot]:
    return [boot for boot in journal.boots if not boot.ready]


def dropped_arms(journal: Journal) -> dict[str, str]:
    """The arms that kept the server from starting, each with its last words."""
    started = _started(journal)
    unproven = (([arm for arm in b.arms if arm not in started], b) for b in _failed(journal))
    return {names[0]: boot.said for names, boot in unproven if len(names) == 1}


def pairs_covered(journal: Journal) -> set[tuple[str, ...]]:
    return {pair for boot in journal.boots if boot.ready for pair in combinations(boot.arms, 2)}


class Configurations:
    def __init__(self, options: Options, vary: Sequence[str], journal: Journal) -> None:
        self._options, self._vary, self._journal = options, vary, journal
        for text in vary:  # A mistake in one is reported now.
            arms.setup("given by --vary", text, options)

    @property
    def _server(self) -> str:
        return switches.server_of(self._options) or str(self._journal.server.get("dialect"))

    def arms(self) -> dict[str, Arm]:
        """The arms that can be put on the user's command."""
        if self._options.attached:
            return {}
        public, command = redactor(self._options).command, self._options.launch or ""
        given = " ".join([*self._options.env, command, *self._options.flags]) + " "
        found = [Arm(public(text), text, text) for text in self._vary]
        found += _switched(self._journal, self._server)
        for setting, texts in named(self._server).variants.items():
            found += (Arm(text, setting, text) for text in texts if f"{text} " not in given)
        usable = {}
        for arm in found:
            with contextlib.suppress(SetupError):  # A container may take no variable, for one.
                self._with_arm(self._options, arm)
                usable[arm.name] = arm
        return usable

    def _with_arm(self, options: Options, arm: Arm) -> Options:
        if not arm.text:
            return arms.on_and_off(options, arm.setting, self._server)[1].options
        options = arms.setup(arm.name, arm.text, options).options
        expected = named(self._server).expected_faults.get(arm.text)
        return replace(options, ignore=(*options.ignore, expected)) if expected else options

    def options(self, names: Collection[str]) -> Options:
        known, options = self.arms(), self._options
        if missing := [name for name in names if name not in known]:
            raise SetupError(f"That needs `{missing[0]}`. Give it with --vary.")
        # An arm that takes flags out must not take out those of another.
        for arm in sorted((known[name] for name in names), key=lambda arm: bool(arm.text)):
            options = self._with_arm(options, arm)
        return options

    def switches_off(self, names: Collection[str]) -> list[str]:
        """The arms that would switch off a feature of this configuration."""
        known = self.arms()
        taken = {known[name].setting for name in names}
        return [arm.name for arm in known.values() if not arm.text and arm.setting not in taken]

    def choose(self, rng: Random, running: Sequence[list[str]]) -> list[str]:
        """Takes the configuration that promises the most for its time, start-up included."""
        booted, bases = [boot for boot in self._journal.boots if boot.ready], self.bases()
        if not any(boot.ready for boot in self._journal.boots[-2:]):
            return []  # The fault may lie with the machine, and not with those flags.
        history = [*(boot.arms for boot in booted), *running]
        on_a_base = [boot.cases for boot in booted if boot.arms in bases]
        begun = sum(on_a_base) >= BASE_CASES or len(on_a_base) >= BASE_EVERY
        if bases and not (begun and any(arms in bases for arms in history[1 - BASE_EVERY :])):
            return min(bases, key=history.count)
        by_arms: defaultdict[tuple[str, ...], list[float]] = defaultdict(list)
        for boot in booted:
            by_arms[tuple(boot.arms)].append(boot.gain / max(1, boot.seconds))
        known = self.arms()
        # A configuration yields less each time, so half of its last yield is expected.
        promises = {key: yields[-1] / 2 for key, yields in by_arms.items() if {*key} <= {*known}}
        if new := self._new(rng, known, running):
            promises[new] = fmean([yields[0] for yields in by_arms.values()][-RECENT:])

        def worth(key: tuple[str, ...]) -> float:
            factor = (DOOMED if self._is_doomed(key) else 1) / (1 + running.count(list(key)))
            return (promises[key] + 1e-3) * factor * rng.uniform(0.5, 1.5)

        return list(max(promises, key=worth))

    def bases(self) -> list[list[str]]:
        """The user's command or, if any request may crash that, each switch that cures it."""
        if not self._is_doomed([]):
            return [[]]
        failed = [boot.arms for boot in _failed(self._journal)]
        cures = ([arm] for arm in self.switches_off([]))
        return [arms for arms in cures if not self._is_doomed(arms) and arms not in failed]

    def _is_doomed(self, names: Collection[str]) -> bool:
        findings = self._journal.having("confirmed", "duplicate")
        return any(is_lasting(f.fault) and not f.avoided and f.applies_to(names) for f in findings)

    def _new(
        self, rng: Random, known: dict[str, Arm], running: Sequence[list[str]]
    ) -> tuple[str, ...]:
        """Of some random configurations, returns the one with most arms and pairs that are new."""
        journal = self._journal
        dropped, started, failed = dropped_arms(journal), _started(journal), _failed(journal)
        usable = [arm for arm in known.values() if arm.name not in dropped]
        suspects = {name for boot in failed for name in boot.arms} - started
        before = [*(boot.arms for boot in self._journal.boots), *running]
        covered = pairs_covered(journal) | {p for c in running for p in combinations(c, 2)}
        seen = started.union(*running)

        def novelty(names: tuple[str, ...]) -> float:
            unproven = [name for name in names if name not in started]
            # A suspect is tried as the only unproven arm, so that a failure is known to be its own.
            unclear = len(unproven) > (1 if suspects & {*names} else 2)
            clashes = any(boot.arms and {*boot.arms} <= {*names} for boot in failed)
            if unclear or clashes or list(names) in before:
                return 0
            own = sum(known[name].text in self._vary and name not in seen for name in names)
            pairs = {*combinations(names, 2)} - covered
            score = 6 * own + 2 * len({*names} - seen) + len(pairs) + 0.1
            return score * (DOOMED if self._is_doomed(names) else 1)

        def drawn() -> tuple[str, ...]:
            chosen = rng.sample(usable, min(len(usable), rng.randint(1, MOST_ARMS)))
            return tuple(sorted({arm.setting: arm.name for arm in chosen}.values()))

        best = max((drawn() for _ in range(CANDIDATES)), key=novelty)
        return best if novelty(best) else ()

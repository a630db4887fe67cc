"""The fields with which a module describes one server. All but `Dialect.name` are optional."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from repro.core.request import Json

Settings = dict[str, Any]
Pairs = Sequence[tuple[str, object]]  # These are keys and values, in the server's order.
Patterns = Sequence[str]  # These are searched for in a log message, and RE2 must accept them.

# Signals 1, 2, 3 and 15 ask a process to stop, so an end by one of them is no crash.
CRASH_SIGNAL = r"(?:[4-9]|11)\b"
CRASH_STATUS = r"(?!0\b|1(?:29|30|43)\b)\d+"


def as_flag(value: object) -> bool | None:
    return value if isinstance(value, bool) else None


def as_inverse(value: object) -> bool | None:
    return not value if isinstance(value, bool) else None


def as_count(value: object) -> int | None:
    return value if type(value) is int and 0 < value < 1 << 40 else None


def as_name(value: object) -> str | None:
    stated = isinstance(value, str) and value != "auto"
    return str(value).removeprefix("torch.")[:500] if stated else None


def zero_if_none(value: object) -> int | None:
    return 0 if value is None else None


def graph_mode(key: str, pairs: Pairs) -> Settings:
    """Says that CUDA graphs are off if the mode under `key` means so."""
    modes = (value for name, value in pairs if name == key)
    off = any("NONE" in str(mode) or mode in (0, "disabled") for mode in modes)
    return {"cuda_graphs": False} if off else {}


class SettingKeys(NamedTuple):
    """A setting that the server states as `key=value` in its log, its JSON or a metric's labels."""

    setting: str  # This is our name for it, such as one of `FLAGS` in monitors/settings.py.
    keys: str  # These are the server's names for it, separated by spaces.
    read: Callable[[object], object] = as_count  # This returns None if the value says nothing.


class SettingPhrase(NamedTuple):
    """A setting that the server states in a sentence of its log."""

    setting: str
    pattern: str
    read: Callable[[re.Match[str]], object] = lambda match: int(match[1])


def first_group(match: re.Match[str]) -> str:
    return match[1]


@dataclass(frozen=True)
class SettingRules:
    """How to read back the settings that the server really runs with."""

    keys: Sequence[SettingKeys] = ()
    phrases: Sequence[SettingPhrase] = ()
    # These lines list settings, however few known keys they hold.
    listings: Patterns = ()
    # These lines only repeat the command line, which the server may yet override in silence.
    echoes: Patterns = ()
    echo_remedy: str = ""  # This sentence tells the user how to get the real settings.
    # This removes from a listing the pairs that would be taken for the main model's.
    clean_listing: Callable[[str], str] = lambda line: line
    # This derives settings that override those of `keys`. It is also shown `derive_from`.
    derive: Callable[[Pairs], Settings] = lambda _: {}
    derive_from: Sequence[str] = ()
    # This reads settings that only their place in an info route's JSON identifies.
    from_document: Callable[[object], Settings] = lambda _: {}


@dataclass(frozen=True)
class MetricRules:
    """How to read the server's Prometheus metrics."""

    # Our name for a metric maps to the server's names, without their prefix and separated by
    # spaces. The first that the server has is used.
    names: Mapping[str, str] = field(default_factory=dict)
    prefix: str = ""  # This is needed only for a prefix that does not end in a colon.
    route: str = "/metrics"
    enabled_by: str = ""  # This flag turns the metrics on, if they are off by default.
    settings_metric: str = ""  # The labels of this metric state settings.
    cache_blocks_label: str = ""  # This one of those labels counts the blocks of the KV cache.
    replica_label: str = ""
    # On a page with this text, a missing count of cache hits means that there was none yet.
    omits_zero_hits_with: str = ""
    # On a page with this text, the gauges keep the last step's values while the server is idle.
    stale_gauges_with: str = ""


@dataclass(frozen=True)
class LogRules:
    """The server's own log lines. Those of CUDA, libc and supervisors are in monitors/logs."""

    # A cause in monitors/logs/fatal_rules.py maps to the lines that report it.
    fatal: Mapping[str, Patterns] = field(default_factory=dict)
    # These say that the server has died, but not of what.
    announcements: Patterns = ()
    # These are the server's reports, as a supervisor, of a worker that died or was signalled.
    worker_deaths: Patterns = ()
    worker_signals: Patterns = ()
    # These fatal lines count even when they are logged as mere warnings.
    understated: Patterns = ()
    # These look fatal, but report an error that was handled.
    harmless: Patterns = ()
    # These exceptions only follow from an earlier one.
    consequences: Patterns = ()
    # After such a line the server kills its own processes, so their signals explain nothing.
    kills_itself: Patterns = ()
    # These begin the name of a systemd unit that runs the server.
    unit_names: Patterns = ()

    # These mark the start of a boot, its end, a served request and an orderly shutdown.
    starting: Patterns = ()
    serving: Patterns = ()
    alive: Patterns = ()
    stopping: Patterns = ()
    # These announce a compilation, which stalls the server.
    compiling: Patterns = ()
    # The rest of such a line quotes a request or a reply.
    quotes: Patterns = ()

    # These pick out the periodic lines with statistics. In those lines, each pattern of `load`
    # and of `acceptance` (of speculative decoding) finds one number, for which `#N` stands.
    statistics: Patterns = ()
    load: Mapping[str, str] = field(default_factory=dict)
    acceptance: Mapping[str, str] = field(default_factory=dict)
    # The group of each holds one acceptance rate for each draft position, separated by commas.
    acceptance_by_position: Patterns = ()


@dataclass(frozen=True)
class Switch:
    """The flags or variables that turn a feature on and off."""

    on: str = ""
    off: str = ""
    # This pattern matches the user's own flags that turn it on, each of which takes a value.
    # Taking them out turns it off.
    own: str = ""
    example: str = ""  # This shows such flags, for a feature that is off without them.
    # This turns off the feature alone, where `off` changes more. It would replace what a flag that
    # matches `clashes` has set, so it is not used together with one.
    narrow: str = ""
    clashes: str = ""


class SideEffect(NamedTuple):
    """Something else that a switch changes, which an experiment has to mention."""

    flag: str
    changes: str
    unless: str  # This pattern matches the flags that hold it fixed.


class RouteCall(NamedTuple):
    """A POST to one of the server's own routes."""

    route: str
    body: Json = {}  # noqa: RUF012


def adapter_as_model(entry: Json) -> Json:
    """A model that is listed with a parent is an adapter of that one."""
    return {"model": str(entry["id"])} if entry.get("parent") and "id" in entry else {}


@dataclass(frozen=True)
class Dialect:
    name: str
    title: str = ""  # This is the name as the server's makers write it.
    # Where the rules of two dialects match the same page or line, the lower number comes first.
    precedence: int = 100

    # A server is recognised by this `owned_by` in /v1/models, which with a colon also begins its
    # metrics' names, or by how its front page begins. With neither it is treated as generic.
    owned_by: str = ""
    front_page: str = ""
    # The JSON of these routes describes the server. Of `a|b`, the first that answers is read.
    info_routes: tuple[str, ...] = ()

    # This gives the body fields that make a reply run to a given length.
    full_length: Callable[[int], Json] = lambda _: {}
    # These body fields put token counts in every chunk, so that a broken stream is placed exactly.
    running_counts: Json = field(default_factory=dict)
    # These body fields may bypass its prefix cache. The preflight tries them in turn.
    cold_switches: tuple[str, ...] = ()

    # These body fields make it continue a last message of the assistant's.
    prefill_fields: Json = field(default_factory=dict)
    # This route lists its LoRA adapters, if /v1/models does not. The function takes an entry of the
    # list, and gives the body fields that select that adapter, or none.
    adapters_route: str = ""
    adapter_fields: Callable[[Json], Json] = adapter_as_model
    # The first of these calls saves a prompt's state, and the others drop it and bring it back.
    save_and_restore: Sequence[RouteCall] = ()
    first_slot: Json = field(default_factory=dict)  # These body fields pick the state to be saved.
    unload: Sequence[RouteCall] = ()  # These calls drop its cache or its model.
    # The name of a feature that it does not keep to maps to where its makers say so.
    documented_gaps: Mapping[str, str] = field(default_factory=dict)

    # It leaves the count of cached tokens out of a reply where that count is 0.
    omits_zero_cached_tokens: bool = False
    # It ends a reply that repeats one token with neither a finish reason nor `[DONE]`.
    cuts_off_repeats: bool = False
    # It cuts a prompt that is too long, and does not refuse it.
    cuts_prompts: bool = False
    # It unloads a model by killing its runner, and tells clients itself when one has died.
    kills_its_runners: bool = False
    # It compiles GPU kernels at their first use, which may be long after the boot. None if unknown.
    compiles_kernels: bool | None = None
    # Whatever the model, it keeps activations or its KV cache in 16 bits or fewer by default.
    low_precision: bool = False
    # Given its version, this is the host memory that it fills with cached prompts, and no leak.
    prompt_cache_mib: Callable[[str], int] = lambda _: 0
    # A text in one of its error messages maps to a sentence that explains the error.
    error_explanations: Mapping[str, str] = field(default_factory=dict)

    # This pattern matches a launch command that starts the server.
    program: str = ""
    # A feature of `ab --flag` maps to its switch.
    switches: Mapping[str, Switch] = field(default_factory=dict)
    side_effects: Sequence[SideEffect] = ()
    # What a hunt varies besides those switches. A setting maps to other values of it, each as flags
    # or variables. None may change what a right reply is, by more than rounding.
    variants: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # A variant maps to the signature of a fault that is its documented price, which a hunt ignores.
    expected_faults: Mapping[str, str] = field(default_factory=dict)
    # A setting maps to the flags that set its size, separated by spaces.
    size_flags: Mapping[str, str] = field(default_factory=dict)

    settings: SettingRules = field(default_factory=SettingRules)
    metrics: MetricRules = field(default_factory=MetricRules)
    log: LogRules = field(default_factory=LogRules)

"""The options of the commands that drive or watch a server, and the `--config` file of them."""

import difflib
import re
import shlex
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import click

from repro.cli import values
from repro.cli.values import UserPath
from repro.cli.verdicts import note_junit

FILE_BYTES = 1 << 20
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\."""


def config_option(options: Iterable[click.Option]) -> click.Option:
    """Builds `--config`. It knows the options of all commands, so that one file serves several."""
    by_name: dict[str, list[click.Option]] = {}
    for option in options:
        by_name.setdefault(str(option.name), []).append(option)

    def load(context: click.Context, _: click.Parameter, path: Path | None) -> None:
        if path is not None:
            context.default_map = _defaults(path, by_name)

    return click.Option(
        ["--config"],
        type=values.UserPath(dir_okay=False, path_type=Path),
        callback=load,
        is_eager=True,
        expose_value=False,
        help="A TOML file of these options. The command line wins.",
    )


def _read(path: Path) -> dict[str, Any]:
    import tomllib

    from repro.workloads.files import input_file

    too_deep = click.BadParameter(f"{path} is {input_file.TOO_DEEP}.")
    try:
        text = input_file.read_text(path, FILE_BYTES)
        # The parser's memory grows with the square of a dotted key's length, so this comes first.
        if re.search(rf"(?m)(?:^|[\[{{,])(?:{_KEY_PART}){{{input_file.MAX_DEPTH + 1}}}", text):
            raise too_deep
        document = tomllib.loads(text)
    except input_file.InputError as error:
        raise click.BadParameter(str(error)) from error
    except RecursionError as error:
        raise too_deep from error
    except ValueError as error:
        raise click.BadParameter(f"{path}: {error}") from error
    if input_file.is_too_deep(document):
        raise too_deep
    return document


def _defaults(path: Path, options: dict[str, list[click.Option]]) -> dict[str, Any]:
    """Returns the file's values by option. A table that is no option's value just groups keys."""
    pairs, defaults = list(_read(path).items()), {}
    for key, value in pairs:
        name = key.replace("-", "_")
        if name in options or name == "flags":
            try:
                defaults[name] = _as_typed(name, value, options.get(name, []))
            except ValueError as error:
                raise click.BadParameter(f"{path}: `{key}`: {error}.") from error
        elif isinstance(value, dict):
            pairs += value.items()
        else:
            close = difflib.get_close_matches(name, [*options, "flags"], 1)
            hint = f" Did you mean `{close[0].replace('_', '-')}`?" if close else ""
            raise click.BadParameter(f"{path}: there is no option `{key}`.{hint}")
    return defaults


def _as_typed(name: str, value: object, options: list[click.Option]) -> object:
    """Returns the value as the command line would give it, since click's types expect text."""
    if isinstance(value, str) and "\0" in value:
        raise ValueError("it holds a NUL character")
    if name == "flags" or any(option.multiple for option in options):
        return _listed(name, value)
    if not isinstance(value, dict | list):
        return str(value)
    if not any(isinstance(option.type, values.Parsed) for option in options):
        raise ValueError("give one value, and not a list or a table")
    return value


def _listed(name: str, value: object) -> list[str]:
    if isinstance(value, dict):
        between = ": " if name == "header" else "="
        return [f"{key}{between}{item}" for key, item in value.items()]
    if isinstance(value, list):
        return [str(item) for item in value]
    return shlex.split(str(value)) if name == "flags" else [str(value)]


TARGET, CONTAINERS = "Target (default: the embedded engine)", "Containers and other hosts"
TRAFFIC, VERDICT, BUDGET = "Traffic", "Verdict", "Budget"
ARMS, VERSIONS, BOOTS = "Arms", "Versions", "Boots"


class Grouped(click.Option):
    def __init__(self, group: str, flag: str, text: str, **settings: Any) -> None:
        super().__init__([flag], help=text, **settings)
        self.group = group


# fmt: off
OPTIONS = [
    Grouped(TARGET, "--defect", "Plant this defect in the embedded engine. May be repeated.",
            multiple=True, metavar="NAME"),
    Grouped(TARGET, "--launch", "Start the server with this shell command, and stop it at the end. "
            "{port} is a free port; flags after `--` replace {flags}, or else follow the server's "
            "own arguments.",
            metavar="COMMAND"),
    Grouped(TARGET, "--env", "Set this for the server that is started. May be repeated.",
            type=values.VARIABLE, multiple=True, metavar="NAME=VALUE"),
    Grouped(TARGET, "--url", "The server's address. Without --launch it is never stopped.",
            type=values.URL),
    Grouped(TARGET, "--api-key", "Sent as a bearer token, and never recorded.",
            envvar="REPRO_API_KEY", show_envvar=True, type=values.KEY),
    Grouped(TARGET, "--header", "An extra 'Name: value' header. May be repeated.",
            type=values.HEADER, multiple=True),
    Grouped(TARGET, "--ready-timeout", "How long the server may take to load.  [default: 30m]",
            type=values.DURATION),
    Grouped(CONTAINERS, "--stop", "Stops what --launch started, such as 'docker compose down'.",
            metavar="COMMAND"),
    Grouped(CONTAINERS, "--log", "The server's log file.", type=UserPath(dir_okay=False)),
    Grouped(CONTAINERS, "--log-cmd", "Prints the server's log, such as 'docker logs -f vllm'.",
            metavar="COMMAND"),
    Grouped(CONTAINERS, "--kernel-log-cmd", "Prints the kernel log of the server's host, such as "
            "'ssh HOST dmesg -w'.", metavar="COMMAND"),
    Grouped(CONTAINERS, "--gpus", "The server's GPUs, whose Xids are its own: indices, UUIDs or "
            "PCI addresses.", type=values.NAMES),
    Grouped(TRAFFIC, "--workload", "With commas, any of: agent, cancel, churn, features, grow, "
            "load, pairs, pressure, protocol, revisit, sweep, all of those, measure, or a Python "
            "file of your own.  "
            "[default: all, unless a file of traffic is given]", type=values.WORKLOAD_NAMES),
    Grouped(TRAFFIC, "--trace", "Your own traffic: ShareGPT, OpenAI requests or batch lines, or "
            "Mooncake. For curl commands, use --ticket.", type=UserPath(dir_okay=False)),
    Grouped(TRAFFIC, "--ticket", "A bug report's request, to send as `repro replay` does: curl "
            "commands, request bodies, messages or a HAR.", type=UserPath(dir_okay=False)),
    Grouped(TRAFFIC, "--prompts", "Prompts to send once each: text, JSON, CSV or YAML. Expected "
            "answers give an accuracy.", type=UserPath(dir_okay=False)),
    Grouped(TRAFFIC, "--raw", "Send --prompts as raw completions, and not as chat.", is_flag=True),
    Grouped(TRAFFIC, "--shots", "Put the first N of --prompts, with their answers, before each of "
            "the others.", type=click.IntRange(0), metavar="N"),
    Grouped(TRAFFIC, "--concurrency", "Conversations at once, and the size of a burst.  "
            "[default: 8, or 4 if gentle or slow; bursts go past the batch limit]",
            type=click.IntRange(1, 10_000), metavar="N"),
    Grouped(TRAFFIC, "--seed", "The same seed plans the same traffic.  [default: random]",
            type=click.IntRange(0, 2**63 - 1), metavar="N"),
    Grouped(TRAFFIC, "--served-model", "The model to ask for.  [default: the first listed]",
            metavar="NAME"),
    Grouped(TRAFFIC, "--max-tokens", "The longest reply to ask for.", type=values.COUNT),
    Grouped(TRAFFIC, "--max-context", "Grow conversations no further than this.",
            type=values.COUNT),
    Grouped(TRAFFIC, "--extra-body", "Fields to add to every request.", type=values.JSON_OBJECT),
    Grouped(TRAFFIC, "--hang-after", "Silence that makes a hang, beyond what the open prompts "
            "need to prefill.  [default: 30s to 5m, by the server]", type=values.DURATION),
    Grouped(TRAFFIC, "--stress", "Send full traffic to a --url server, and not the gentle kind.",
            is_flag=True),
    Grouped(VERDICT, "--check", "A Python file with checks of your own. May be repeated.",
            type=UserPath(dir_okay=False), multiple=True),
    Grouped(VERDICT, "--max-kl", "Call a mean KL above this a divergence, whatever the server's "
            "noise.", type=click.FloatRange(0), metavar="NATS"),
    Grouped(VERDICT, "--reference", "Hold the server's logprobs against another implementation of "
            "its model: a URL, a launch command with {port}, or a Hugging Face folder.",
            metavar="OTHER"),
    Grouped(VERDICT, "--keep-going", "Carry on after a fault, restarting a launched server "
            "if need be, and group repeats.", is_flag=True),
    Grouped(VERDICT, "--fault", "Follow this kind of fault, or a signature or its start, and go "
            "on past others while the server lives. May be repeated.", multiple=True,
            metavar="FAULT"),
    Grouped(VERDICT, "--ignore", "Set aside a known kind of fault, or a signature or its start, "
            "and carry on. May be repeated.", multiple=True, metavar="FAULT"),
    Grouped(VERDICT, "--require", "The run is inconclusive if this check is unknown. May be "
            "repeated.", multiple=True, metavar="CHECK"),
    Grouped(VERDICT, "--slo", "A latency objective, such as 'ttft:p99<2s', for ttft, tpot or e2e. "
            "A miss is a fault. May be repeated.", type=values.OBJECTIVE, multiple=True),
    Grouped(VERDICT, "--baseline", "Compare this run's speed and answers with these earlier runs.",
            type=UserPath(), multiple=True, metavar="RUN..."),
    Grouped(BUDGET, "--duration", "End this long after readiness, such as 90s or 8h.",
            type=values.DURATION),
    Grouped(BUDGET, "--tokens", "End after this many generated tokens, such as 200k.  [default: "
            "one pass of the workloads]", type=values.COUNT),
    Grouped(BUDGET, "--out", "A new or empty folder for the run.  [default: under runs/]",
            type=UserPath(file_okay=False)),
]
# The commands with many boots use these in place of the options above with the same names.
MANY_BOOTS = [
    Grouped(BUDGET, "--duration", "The longest that a boot runs after readiness, such as 10m.",
            type=values.DURATION),
    Grouped(BUDGET, "--tokens", "Each boot's generated tokens, such as 200k.  [default: a pilot "
            "sets it at several times the tokens to the fault]", type=values.COUNT),
    Grouped(BUDGET, "--max-time", "Start no boot that would end later than this.",
            type=values.DURATION),
    Grouped(BUDGET, "--out", "The experiment's folder. Given again, it resumes.  [default: under "
            "runs/]", type=UserPath(file_okay=False)),
]
CLUSTER = [
    Grouped(BOOTS, "--ray", "Run the boots on this Ray cluster; `local` starts one here.",
            metavar="ADDRESS"),
    Grouped(BOOTS, "--gpus-per-boot", "The GPUs that Ray gives each boot.  [default: 1, or 0 if "
            "the cluster has none]",
            type=click.IntRange(0, 1024), metavar="N"),
]
AB = [
    Grouped(ARMS, "--flag", "Compare this feature on and off, with the server's own flags. "
            "`drafts` is speculative decoding.",
            type=click.Choice(["async-scheduling", "prefix-caching", "drafts", "cuda-graphs"])),
    Grouped(ARMS, "--a", "One arm: flags, or a whole launch command, after any NAME=VALUE "
            "variables.  [default: none]", metavar="ARM"),
    Grouped(ARMS, "--b", "The other arm.  [default: none]", metavar="ARM"),
    Grouped(ARMS, "--arm", "A named arm. May be repeated.", multiple=True, metavar="NAME=ARM"),
    Grouped(BOOTS, "--boots", "Boots of each arm.  [default: 5, and more until it is decided]",
            type=click.IntRange(1, 1000), metavar="N"),
    Grouped(BOOTS, "--max-boots", "Extend an undecided experiment up to this many boots per arm.  "
            "[default: 50, or no extension with --boots]",
            type=click.IntRange(1, 1000), metavar="N"),
    Grouped(TRAFFIC, "--concurrency", "Conversations at once. Several, such as 32,64,128, are "
            "each measured and tabulated, in place of the mix.", type=values.LEVELS, metavar="N"),
]
BISECT = [
    Grouped(VERSIONS, "--good", "A commit without the fault.", metavar="REVISION"),
    Grouped(VERSIONS, "--bad", "A commit with it.  [default: HEAD]", metavar="REVISION"),
    Grouped(VERSIONS, "--repo", "The git repository, which is only read.  [default: .]",
            type=UserPath(file_okay=False, exists=True)),
    Grouped(VERSIONS, "--versions", "In place of commits: versions with commas, from a good one "
            "to a bad one. Each replaces {version} in the commands.", type=values.NAMES),
    Grouped(VERSIONS, "--build", "Builds or installs a version. If it fails, that one is skipped.",
            metavar="COMMAND"),
    Grouped(BOOTS, "--max-boots", "Stop after this many further boots.  [default: 100]",
            type=click.IntRange(1, 100_000), metavar="N"),
]
FOLLOWED = Grouped(VERDICT, "--fault", "The fault to follow: a kind, or a signature or its start."
                   "  [default: the worst]", multiple=True, metavar="FAULT")
OTHER_DEFECT = Grouped(TARGET, "--defect", "For the embedded engine: this in place of the recorded "
                       "defects, or `none`.", multiple=True, metavar="NAME")
REPLAY = [
    FOLLOWED,
    OTHER_DEFECT,
    Grouped(BOOTS, "--boots", "Replay on this many fresh boots, and give the rate.",
            type=click.IntRange(1, 1000), metavar="N"),
    Grouped(TRAFFIC, "--rounds", "Send the record this many times on each boot.  [default: 1]",
            type=click.IntRange(1, 1_000_000), metavar="N"),
    Grouped(BUDGET, "--max-time", "Stop after this long.", type=values.DURATION),
    Grouped(BUDGET, "--out", "A folder for the replay. With --boots, given again, it resumes.  "
            "[default: under runs/]", type=UserPath(file_okay=False)),
]
SHRINK = [
    FOLLOWED,
    OTHER_DEFECT,
    Grouped(BOOTS, "--boots", "Verify the reproducer on this many fresh boots.  [default: 5, or 3 "
            "where they are slow and it never misses]", type=click.IntRange(1, 1000), metavar="N"),
    Grouped(BUDGET, "--max-time", "Stop by then, with the best so far.  [default: 270s, or more "
            "for slow boots and tries]", type=values.DURATION),
]
EXPLAIN = [
    Grouped(ARMS, "--suspect", "A further thing to try: flags, or a whole launch command, after "
            "any NAME=VALUE variables. May be repeated.", multiple=True, metavar="ARM"),
    Grouped(BOOTS, "--boots", "Boots for each flag that is tried, and to verify the reproducer.  "
            "[default: 5]",
            type=click.IntRange(1, 1000), metavar="N"),
    Grouped(BUDGET, "--max-time", "The time for all steps. The soak gets a third at most.",
            type=values.DURATION),
    Grouped(BUDGET, "--out", "A folder for the run. Given again, it resumes.  [default: under "
            "runs/]", type=UserPath(file_okay=False)),
]
VARY = Grouped(ARMS, "--vary", "A further change for a hunt to try, beside the server's usual "
               "ones: flags, after any NAME=VALUE variables. May be repeated.", multiple=True,
               metavar="ARM")
HUNT = [
    VARY,
    Grouped(BOOTS, "--workers", "Run this many servers at once on this machine.  [default: 1]",
            type=click.IntRange(1, 256), metavar="N"),
    Grouped(BUDGET, "--duration", "Begin nothing after this long, such as 8h. Earlier runs in "
            "the same --out count.  [default: until Ctrl-C]", type=values.DURATION),
    Grouped(BUDGET, "--out", "The hunt's folder. Given again, it resumes.  [default: under runs/]",
            type=UserPath(file_okay=False)),
    Grouped(TRAFFIC, "--corpus", "Begin with the cases of this earlier hunt. May be repeated.",
            type=UserPath(file_okay=False, exists=True, path_type=Path), multiple=True,
            metavar="HUNT"),
]
JUNIT = Grouped(VERDICT, "--junit", "Also write the verdict and the checks to this file, as JUnit "
                "XML.", type=UserPath(dir_okay=False, path_type=Path), expose_value=False,
                callback=note_junit)
# fmt: on

CONFIG = config_option(
    [*OPTIONS, *MANY_BOOTS, *CLUSTER, *AB, *BISECT, *REPLAY, *EXPLAIN, *HUNT, JUNIT]
)


def shared(names: Collection[str] | None = None) -> list[click.Parameter]:
    return [*(option for option in OPTIONS if names is None or option.name in names), JUNIT, CONFIG]


def for_many_boots(own: list[Grouped]) -> list[click.Parameter]:
    return _with([*own, *CLUSTER, *MANY_BOOTS], {"keep_going", "baseline", "slo", "stress"})


def for_explain() -> list[click.Parameter]:
    return _with(EXPLAIN, {"keep_going", "baseline", "slo"})


def for_hunt() -> list[click.Parameter]:
    dropped = {"keep_going", "baseline", "fault", "require", "slo", "ticket", "tokens"}
    parameters = _with([*HUNT, *CLUSTER], dropped)
    return [parameter for parameter in parameters if parameter is not JUNIT]


def from_a_record(own: list[Grouped]) -> list[click.Parameter]:
    kept = ("served_model", "extra_body", "hang_after")
    chosen = (option for option in OPTIONS if option.group not in (TARGET, CONTAINERS))
    return _with(own, {option.name for option in chosen if option.name not in kept})


def _with(added: list[Grouped], dropped: Collection[str | None]) -> list[click.Parameter]:
    dropped = {*dropped, *(option.name for option in added)}
    options = [*added, *(option for option in OPTIONS if option.name not in dropped), JUNIT]
    order = [ARMS, VERSIONS, BOOTS, BUDGET, TARGET, CONTAINERS, TRAFFIC, VERDICT]
    return [*sorted(options, key=lambda option: order.index(option.group)), CONFIG]


def _spread(args: list[str], option: str) -> list[str]:
    """Lets `option` take all the words after it, as a shell's wildcard gives them."""
    spread: list[str] = []
    for at, word in enumerate(args):
        if word == "--":
            return spread + args[at:]
        if spread[-2:-1] == [option] and not word.startswith("-"):
            spread.append(option)
        spread.append(word)
    return spread


class GroupedCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, _spread(args, "--baseline"))
        except click.NoSuchOption as error:
            hint = "The server's own flags go after `--`."
            raise click.UsageError(f"{error.format_message()} {hint}", ctx) from error

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                sections.setdefault(getattr(parameter, "group", "Other"), []).append(row)
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows)

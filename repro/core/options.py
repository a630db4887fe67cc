"""What the user asked for. The fields are the command line's options, by the same names."""

from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

from repro.core.launch_command import UndeliverableError, require_takes_flags

TRAFFIC_FILES = ("trace", "prompts", "ticket")  # Each is an option, and the workload that sends it.
ENGINE_NEEDS = ("torch", "aiohttp", "safetensors", "tokenizers")
NO_ENGINE = f"The embedded engine is not installed: `pip install {' '.join(ENGINE_NEEDS)}`."


class SetupError(Exception):
    """The run cannot be made as asked. The message names the cause and the way out."""


def engine_is_installed() -> bool:
    return all(map(find_spec, ENGINE_NEEDS))


class Options(Struct, kw_only=True):
    # Target
    defect: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    launch: str | None = None
    env: tuple[str, ...] = ()  # Each NAME=VALUE.
    url: str | None = None
    api_key: str | None = None
    header: tuple[str, ...] = ()  # Each is "Name: value".
    ready_timeout: float | None = None
    # Containers and other hosts
    stop: str | None = None
    log: str | None = None
    log_cmd: str | None = None
    kernel_log_cmd: str | None = None
    gpus: tuple[str, ...] = ()
    # Traffic
    workload: tuple[str, ...] = ()
    trace: str | None = None
    prompts: str | None = None
    ticket: str | None = None
    raw: bool = False
    shots: int = 0
    concurrency: int | None = None
    seed: int | None = None
    served_model: str | None = None
    max_tokens: int | None = None
    max_context: int | None = None
    extra_body: dict[str, Any] | None = None
    hang_after: float | None = None
    stress: bool = False
    # Verdict
    check: tuple[str, ...] = ()
    max_kl: float | None = None
    reference: str | None = None  # A URL, a launch command or a model's folder.
    keep_going: bool = False
    fault: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    require: tuple[str, ...] = ()
    slo: tuple[str, ...] = ()
    baseline: tuple[str, ...] = ()
    # Budget
    duration: float | None = None
    tokens: int | None = None
    out: str | None = None
    # Set by `replay`.
    replay: str | None = None  # The run folder.
    replay_boot: int | None = None  # The boot of that run which had the fault.
    expected: str | None = None  # That fault's signature.
    rounds: int = 1
    # Set by an experiment for its boots.
    levels: tuple[int, ...] = ()  # They come from a `--concurrency` that lists several.
    measured: bool = False  # The `measure` workload comes first.
    matched: bool = False  # Turns are shared out by work done, so that speed does not change them.
    # It ends the run as `tokens` does, but leaves the workloads' turns as they were.
    stop_at: int | None = None
    reach: int | None = None  # The longest prompt of the sweep.

    @property
    def variables(self) -> dict[str, str]:
        return {name: value for name, _, value in (pair.partition("=") for pair in self.env)}

    @property
    def traffic_files(self) -> dict[str, str]:
        return {name: path for name in TRAFFIC_FILES if (path := getattr(self, name))}

    @property
    def token_limit(self) -> int | None:
        return self.tokens or self.stop_at

    @property
    def attached(self) -> bool:
        return self.url is not None and self.launch is None

    @property
    def gentle(self) -> bool:
        return self.attached and not self.stress

    @property
    def headers(self) -> dict[str, str]:
        key = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return key | self.extra_headers

    @property
    def extra_headers(self) -> dict[str, str]:
        return {name: value for name, _, value in (line.partition(": ") for line in self.header)}

    def validate(self) -> None:
        if self.api_key and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise SetupError("The API key holds a character that an HTTP header cannot.")
        authorised = any(name.lower() == "authorization" for name in self.headers)
        if authorised and self.url and urlsplit(self.url).username:
            raise SetupError("Give either a user and password in --url or a key, not both.")
        if self.launch is not None and not self.launch.strip():
            raise SetupError("--launch is empty. Give the server's command, or leave it out.")
        if self.defect and (self.launch or self.url):
            raise SetupError("--defect is for the embedded engine; drop --launch and --url.")
        if self.flags and self.attached:
            raise SetupError("Flags after `--` need a server that we start. Use --launch.")
        if self.env and self.attached:
            raise SetupError("--env needs a server that we start. Use --launch.")
        if self.fault and self.keep_going:
            raise SetupError("--fault stops at that fault, and --keep-going at none. Give one.")
        if (self.raw or self.shots) and not self.prompts:
            raise SetupError("--raw and --shots say how to send --prompts FILE, so give that too.")
        if self.stop and not self.launch:
            raise SetupError("--stop needs --launch: we never stop a server that we did not start.")
        if self.launch and not self.url and "{port}" not in self.launch:
            raise SetupError("--launch needs {port} in its command, or --url for a fixed address.")
        if self.launch and self.flags:
            try:
                require_takes_flags(self.launch)
            except UndeliverableError as error:
                raise SetupError(str(error)) from error

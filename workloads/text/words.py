"""The names that fill the templates, and the function that fills them."""

import re
from collections.abc import Callable, Mapping
from random import Random

SERVICES = (
    "billing", "checkout", "search", "inventory", "gateway", "scheduler", "catalog", "shipping",
    "payments", "accounts", "reports", "uploads", "sessions", "alerts", "pricing", "orders",
    "exports", "reviews", "routing", "ledger",
)  # fmt: skip
THINGS = (
    "request", "record", "invoice", "order", "message", "token", "batch", "event", "session",
    "payload", "entry", "job",
)  # fmt: skip
PARTS = (
    "cache", "queue", "parser", "worker", "client", "handler", "router", "index", "pool", "store",
    "reader", "writer",
)  # fmt: skip
VERBS = (
    "load", "save", "parse", "build", "check", "merge", "send", "fetch", "update", "close", "retry",
    "flush",
)  # fmt: skip
SETTINGS = (
    "timeout", "batch_size", "max_retries", "pool_size", "cache_ttl", "queue_limit", "log_level",
    "worker_count",
)  # fmt: skip
ENVIRONMENTS = ["staging", "production", "development"]
PACKAGES = ["requests", "pydantic", "sqlalchemy", "redis", "click", "httpx", "celery", "alembic"]

SLOTS: dict[str, Callable[[Random], str]] = {
    "service": lambda rng: rng.choice(SERVICES),
    "thing": lambda rng: rng.choice(THINGS),
    "part": lambda rng: rng.choice(PARTS),
    "verb": lambda rng: rng.choice(VERBS),
    "setting": lambda rng: rng.choice(SETTINGS),
    "environment": lambda rng: rng.choice(ENVIRONMENTS),
    "package": lambda rng: rng.choice(PACKAGES),
    "number": lambda rng: str(rng.randint(2, 480)),
    "digit": lambda rng: str(rng.randint(1, 9)),
    "clock": lambda rng: f"{rng.randrange(24):02}:{rng.randrange(60):02}:{rng.randrange(60):02}",
    "commit": lambda rng: f"{rng.getrandbits(28):07x}",
    "function": lambda rng: f"{rng.choice(VERBS)}_{rng.choice(THINGS)}",
    "folder": lambda rng: f"src/{rng.choice(SERVICES)}",
    "path": lambda rng: f"src/{rng.choice(SERVICES)}/{rng.choice(PARTS)}.py",
    "branch": lambda rng: f"fix/{rng.choice(SERVICES)}-{rng.choice(PARTS)}",
    "table": lambda rng: f"{rng.choice(SERVICES)}_{rng.choice(THINGS)}s",
}
FIELD = re.compile(r"<([a-z]+|[^<>|]+(?:\|[^<>|]+)+)>")


def fill(template: str, rng: Random, given: Mapping[str, str] | None = None) -> str:
    """Replace each `<slot>` by its given value or a drawn one, and `<a|b>` by a or b."""

    def value(match: re.Match[str]) -> str:
        name = match[1]
        if "|" in name:
            return rng.choice(name.split("|"))
        return given[name] if given and name in given else SLOTS[name](rng)

    return FIELD.sub(value, template)


def subject(rng: Random) -> dict[str, str]:
    """The names that one piece of text keeps coming back to."""
    return {name: SLOTS[name](rng) for name in ("service", "part", "thing")}

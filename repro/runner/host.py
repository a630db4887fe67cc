"""Describes this machine and its limits, and tells whether an address is its own."""

import contextlib
import errno
import os
import platform
import resource
import socket
from typing import Any
from urllib.parse import urlsplit

import psutil
import pynvml

MOST_CLAIMS = 8
_claims: list[socket.socket] = []


def allow_many_streams() -> None:
    """Raises the limit on open files, as the usual 1,024 is less than one burst needs."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))


def hardware() -> dict[str, Any]:
    return {
        "host": socket.gethostname(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cores": os.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "python": platform.python_version(),
    }


def is_local(url: str) -> bool:
    try:
        found = socket.getaddrinfo(urlsplit(url).hostname, None)
    except (OSError, UnicodeError):
        return False
    own = {"0.0.0.0", "::", "::1"}
    own |= {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    return any(str(address[0]).startswith("127.") or address[0] in own for *_, address in found)


def is_loopback(address: str) -> bool:
    """`address` has the form HOST:PORT."""
    return address.startswith(("127.", "localhost", "[::1]"))


def visible_gpus() -> int:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return sum(name.strip() not in ("", "-1") for name in listed.split(","))
    try:
        pynvml.nvmlInit()
        return int(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError:
        return 0


def free_port() -> int:
    """A server takes a while to bind its port, and meanwhile another run could be given the same.

    So the UDP port of that number is held as a claim, which other runs heed.
    """
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address, claim = probe.getsockname(), socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(address)
        except OSError as error:
            claim.close()
            if error.errno == errno.EADDRINUSE:
                continue
        if len(_claims) >= MOST_CLAIMS:
            _claims.pop(0).close()
        _claims.append(claim)
        return int(address[1])


def port_of(url: str) -> int:
    parts = urlsplit(url)
    return parts.port or (443 if parts.scheme == "https" else 80)

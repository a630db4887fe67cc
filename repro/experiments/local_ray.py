"""A Ray cluster on this machine that contacts no other.

Left alone, Ray probes an outside address for its own, asks for cloud metadata and sends a usage
report, even with its statistics off.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

LOOPBACK = "127.0.0.1"
NO_REPORTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": f"http://{LOOPBACK}:9/",
}
NO_PROBE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # Read when Ray is imported.
NODE = {"node_ip_address": LOOPBACK, "include_dashboard": False}


@contextlib.contextmanager
def started(**head: Any) -> Iterator[Any]:
    """Yields the `ray.cluster_utils.Cluster`. The environment is Ray's for as long as it runs."""
    # Not under TMPDIR, which may be too long a path for Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # Spares the metadata query.
        with mock.patch.dict(os.environ, NO_REPORTS | NO_PROBE, HOME=home, RAY_TMPDIR=home):
            from ray.cluster_utils import Cluster

            cluster = Cluster()
            try:
                cluster.add_node(**NODE, **head)
                yield cluster
            finally:
                cluster.shutdown()

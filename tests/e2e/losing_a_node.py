"""Runs `repro ARGUMENTS` on a Ray cluster of two nodes, and kills one in the middle of a boot.

Only for a network namespace that has nothing but loopback: losing_a_node.py OUT ARGUMENTS
"""

import contextlib
import socket
import sys
from pathlib import Path

import psutil

from repro.experiments.cluster import LOCAL_NODE, local_cluster
from repro.hunt import journal
from tests.support.experiments import boots_done
from tests.support.running import all_gone, repro, until


def serving(raylet):
    """The processes under it, once a server is among them."""
    with contextlib.suppress(psutil.Error):
        tree = raylet.children(recursive=True)
        if any(word.endswith("server.py") for each in tree for word in each.cmdline()):
            return tree
    return None


def is_under_way(out):
    return len(journal.read(out).boots) >= 2 if journal.is_hunt(out) else boots_done(out) >= 3


def main(out, *arguments):
    assert [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == ["lo"]
    small = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 100 * 2**20}
    with local_cluster(**small) as cluster:
        node = cluster.add_node(**LOCAL_NODE, **small)
        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
        with repro(*arguments, "--out", out, "--ray", cluster.address) as process:
            until(lambda: is_under_way(Path(out)), process)
            tree = until(lambda: serving(raylet), process)
            cluster.remove_node(node, allow_graceful=False)
            print(process.communicate(timeout=240)[0])
        psutil.wait_procs(tree, timeout=20)
        assert all_gone(tree), "the lost node's server outlived it"
    return process.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

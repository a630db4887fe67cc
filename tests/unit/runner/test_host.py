"""Choosing a port for a launched server."""

import socket

import pytest

from repro.runner.host import free_port


def test_a_port_is_claimed_against_other_runs_and_stays_free_for_the_server():
    address = "127.0.0.1", free_port()
    with socket.socket(type=socket.SOCK_DGRAM) as claim, pytest.raises(OSError, match="in use"):
        claim.bind(address)
    socket.create_server(address).close()

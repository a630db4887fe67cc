"""Each suggested command reaches a shell, and then the command line's parser, as it was meant."""

import subprocess

import pytest

from repro.analysis.commands import on_its_server
from repro.cli.reproduce import replay, shrink
from repro.cli.soak import soak
from repro.core.options import Options

LAUNCH = "serve `id -u` 'my  model' $HOME\nexec x --port {port}"


def parsed(command, line):
    assert "`" not in line and line == " ".join(line.split())
    script = f"repro() {{ printf '%s\\0' \"$@\"; }}; {line}"
    words = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True)
    return command.make_context(command.name, words.stdout.split("\0")[1:-1]).params


@pytest.mark.parametrize("command", [shrink, replay])
def test_the_recorded_server_is_named_again(tmp_path, command):
    options = Options(
        launch=LAUNCH,
        env=("CUDA_VISIBLE_DEVICES=0,1",),
        gpus=("0", "1"),
        hang_after=90.0,
        flags=("-x",),
    )
    given = parsed(command, on_its_server(options, command.name, str(tmp_path)))
    for name in ("launch", "env", "gpus", "hang_after", "flags"):
        assert given[name] == getattr(options, name)


def test_the_traffic_is_repeated_unless_the_command_sets_it():
    options = Options(
        url="http://localhost:1", stress=True, seed=0, concurrency=9, extra_body={"a": 1}
    )
    given = parsed(soak, on_its_server(options, "soak", "--concurrency", "3", traffic=True))
    assert (given["concurrency"], given["seed"], given["stress"]) == (3, 0, True)
    assert given["extra_body"] == {"a": 1}

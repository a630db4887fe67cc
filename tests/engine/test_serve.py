"""The flags of `repro serve`."""

import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from repro.cli import main
from repro.engine import defects
from repro.engine.defects.catalogue import DEFECTS


def test_every_defect_is_listed_plantable_and_explained_in_the_docs():
    listing = CliRunner().invoke(main, ["serve", "--list-defects"])
    page = (Path(__file__).parents[2] / "docs/reference/defects.md").read_text()
    titles = [f"{name} †" if defect.invented else name for name, defect in DEFECTS.items()]
    assert listing.exit_code == 0
    assert re.findall(r"^[a-z].*", listing.output, re.MULTILINE) == titles
    assert all(defect.mechanism in " ".join(listing.output.split()) for defect in DEFECTS.values())
    for text in (listing.output, page):
        assert all(defect.invented in " ".join(text.split()) for defect in DEFECTS.values())
    parts = defects.plant(DEFECTS)
    planted = {base.__module__ for part in vars(parts).values() for base in part.__mro__}
    assert planted >= {f"{defects.__name__}.{name.replace('-', '_')}" for name in DEFECTS}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--inject", "draw"], "POINT:RATE"),
        (["--host", ""], "such as 127.0.0.1"),
        (["--host", "127.0..1"], "such as 127.0.0.1"),
        (["--stall-ms", "nan"], "from 0 to 1000"),
        (["--inject", "draw:2"], "from 0 to 1"),
        (["--inject", "sample:0.1"], "sampler-read"),
        (["--defect", "late"], "late-accept-wait"),
        (["--replay-window", "3"], "one step's 4 tokens"),
        (["--model", str(Path(__file__).parent)], "config.json"),
        (["--max-model-len", "70000"], "past the model's 65536"),
        (["--num-gpu-blocks-override", "100"], "lower --max-model-len"),
    ],
)
def test_a_bad_flag_gets_the_way_out(flags, words):
    result = CliRunner().invoke(main, ["serve", "--device", "cpu", *flags])
    assert result.exit_code == 2 and words in result.output


@pytest.mark.parametrize(
    ("flags", "window"),
    [
        (["--device", "cpu"], 0),
        (["--device", "cuda"], 16),
        (["--device", "cuda", "--replay-window", "0"], 0),
        (["--device", "cpu", "--defect", "replay-window-flush"], 16),
    ],
)
def test_a_gpu_or_a_defect_that_lies_there_gets_the_replay_window(monkeypatch, flags, window):
    def refuse(config, *_):
        raise OSError(f"the window is {config.replay_window}.")

    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda: (1 << 36, 1 << 36))
    monkeypatch.setattr("repro.engine.http.server.serve", refuse)
    assert f"the window is {window}." in CliRunner().invoke(main, ["serve", *flags]).output

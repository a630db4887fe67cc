"""Creates a hunt's folder, or opens one to resume it."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path

from msgspec.structs import replace

from repro import __version__
from repro.core.options import Options, SetupError
from repro.experiments import folders
from repro.experiments.driver import binding_options
from repro.hunt import corpus as corpora
from repro.hunt import journal as journals
from repro.hunt.configurations import Configurations
from repro.hunt.coordinator import Hunt
from repro.hunt.corpus import CORPUS, Corpus, Entry
from repro.hunt.journal import HUNT, Journal
from repro.hunt.seeds import seeds
from repro.runner import plugins
from repro.runner.recorder import redactor
from repro.runner.run import new_folder


@contextlib.contextmanager
def opened(options: Options, vary: Sequence[str], earlier: Sequence[Path]) -> Iterator[Hunt]:
    """The corpus begins with the seeds and with the cases of the `earlier` hunts."""
    options.validate()
    if options.gentle:
        raise SetupError("A hunt tries to break its server. With --url, add --stress to allow it.")
    if vary and options.attached:
        raise SetupError("--vary needs a server that we start. Use --launch.")
    options = replace(options, workload=options.workload or ("all",))
    # This reports a mistake in a user's file now, and not in each boot.
    plugins.workloads(options)
    plugins.checks(options)
    own = {"vary": [redactor(options).command(text) for text in vary]}
    fresh = Journal(
        version=__version__,
        started_at=datetime.now().astimezone().isoformat(timespec="seconds"),
        seed=random.randrange(1_000_000) if options.seed is None else options.seed,
        options=binding_options(replace(options, duration=None), own),
    )
    Configurations(options, vary, fresh)
    # Another server's signals are all new again, so only the cases are taken over.
    taken = [Entry(entry.case) for path in earlier for entry in corpora.read(path).entries]
    folder = Path(options.out) if options.out else new_folder("hunt")
    with folders.locked(folder):
        folders.begin(folder / HUNT, fresh)
        journal = journals.read(folder)
        if not journal.boots:  # The user may be correcting a command that never started.
            journal = fresh
        folders.require_same(folder, "a hunt", journal.options, fresh.options)
        corpus = Corpus(entries=[*taken, *seeds()])
        corpus.merge(corpora.read(folder) if (folder / CORPUS).exists() else Corpus())
        yield Hunt(folder, options, vary, journal, corpus)

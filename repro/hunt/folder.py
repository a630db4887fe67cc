"""A hunt's folder: creating it, opening it to resume, and saving it."""

import contextlib
import random
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from msgspec.structs import replace

from repro import __version__, reporting
from repro.analysis.results import WITHOUT
from repro.core.options import Options, SetupError
from repro.core.record import write_json
from repro.experiments import folders
from repro.experiments.driver import binding_options
from repro.hunt import corpus as corpora
from repro.hunt import journal as journals
from repro.hunt import triage
from repro.hunt.configurations import OFF, Configurations
from repro.hunt.corpus import CORPUS, Corpus, Entry
from repro.hunt.journal import HUNT, PLACES, Finding, Journal, folder_of
from repro.hunt.seeds import seeds
from repro.hunt.tasks import Change
from repro.runner import plugins
from repro.runner.recorder import redactor
from repro.runner.run import new_folder


@dataclass
class Hunt:
    folder: Path
    options: Options
    journal: Journal
    corpus: Corpus
    configurations: Configurations

    def save(self, busy: Container[Path]) -> None:
        """A finding's folder is moved to where its status belongs, unless a task is busy in it."""
        write_json(self.folder / CORPUS, self.corpus)
        write_json(self.folder / HUNT, self.journal)
        for finding in self.journal.findings:
            now, due = folder_of(self.folder, finding), self.folder / PLACES[finding.status]
            if now.parent != due and now.is_dir() and now not in busy:
                due.mkdir(exist_ok=True)
                # Its page suggests commands that name the folder.
                reporting.build(now.rename(due / finding.name))

    def for_script(self, arms: Sequence[str]) -> Options:
        """The options with which a reproducer is run."""
        options = self.configurations.options(arms)
        traffic = {"workload": (), "trace": None, "prompts": None, "raw": False, "shots": 0}
        return replace(options, **traffic, reference=None, duration=None, seed=self.journal.seed)

    def changes_for(self, finding: Finding) -> list[Change]:
        """Each arm is taken away in turn, and for a serious fault each feature is switched off."""
        arms = finding.arms
        switches = [] if triage.is_mild(finding.fault) else self.configurations.switches_off(arms)
        changed = {arm: [each for each in arms if each != arm] for arm in arms}
        changed |= {arm: [*arms, arm] for arm in switches}
        return [
            Change(
                arm, WITHOUT + (arm if arm in arms else arm.removeprefix(OFF)), self.for_script(new)
            )
            for arm, new in changed.items()
        ]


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
    taken = [
        Entry(entry.case, is_due=True) for path in earlier for entry in corpora.read(path).entries
    ]
    folder = Path(options.out) if options.out else new_folder("hunt")
    with folders.locked(folder):
        folders.begin(folder / HUNT, fresh)
        journal = journals.read(folder)
        if not journal.boots:  # The user may be correcting a command that never started.
            journal = fresh
        folders.require_same(folder, "a hunt", journal.options, fresh.options)
        corpus = Corpus(entries=[*taken, *seeds()])
        corpus.merge(corpora.read(folder) if (folder / CORPUS).exists() else Corpus())
        yield Hunt(folder, options, journal, corpus, Configurations(options, vary, journal))

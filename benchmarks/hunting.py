"""Compares a hunt with the same mutators unguided, and with a soak, by bugs found over time.

Usage: python -m benchmarks.hunting planted|known [--out FILE] [--seeds N] [--jobs N] [NAME ...]
Each run ends when it has found its bug. A run that is already in the file is not made again.
"""

import argparse
import json
import multiprocessing
import re
import tempfile
from pathlib import Path
from random import Random
from typing import NamedTuple

import pandas as pd
from msgspec.structs import replace
from scipy.stats import binomtest, wilcoxon

from benchmarks.real_bugs import BUGS
from repro.analysis.summary import summarise
from repro.core.events import Ready
from repro.core.options import Options
from repro.core.record import Item, Record
from repro.engine.defects.catalogue import DEFECTS
from repro.hunt.cases import Case
from repro.hunt.corpus import Corpus, Entry
from repro.hunt.explorer import Assignment, Explorer
from repro.hunt.feedback import Observation
from repro.hunt.growth import DIMENSIONS
from repro.hunt.seeds import seeds
from repro.runner.run import Run
from repro.runner.soak import soak

# A hunt borrows a soak's workloads. The first two methods go without them, since those would find
# most bugs at the same moment for both.
METHODS = ("guided", "unguided", "soak", "hunt")
WITHOUT_BORROWED = ("revisit",)
KEPT_SHARE = 0.5  # A guided hunt keeps about this share of its first mutants.


class UnguidedCorpus(Corpus):
    """It has the same seeds with the same weights, but nothing that the server does changes it."""

    def consider(self, case: Case, parent: Entry, seen: Observation) -> None:
        self.signals |= seen.new
        if case != parent.case and Random(repr(case)).random() < KEPT_SHARE:
            self.entries.append(Entry(case, parent.worth, parent.seconds))


class Target(NamedTuple):
    name: str
    options: Options
    signature: str  # A pattern for the signatures that count as finding it.


class Job(NamedTuple):
    target: Target
    method: str
    seed: int
    seconds: float


def planted() -> list[Target]:
    return [
        Target(
            name, Options(flags=("--defect", name, *each.flags)), f"^({'|'.join(each.shows_as)}):"
        )
        for name, each in DEFECTS.items()
    ]


def known() -> list[Target]:
    return [Target(bug.name, Options(launch=bug.launch), bug.signature) for bug in BUGS]


def measure(job: Job) -> dict[str, object]:
    """A hunt's first boot outlasts these runs, so that boot is all that is run of it."""
    assignment = Assignment(corpus=Corpus(entries=list(seeds())))
    if job.method == "unguided":  # Its cases only grow where the mutator happens to grow them.
        assignment = Assignment(corpus=UnguidedCorpus(entries=list(seeds())), tried={*DIMENSIONS})
    is_it = re.compile(job.target.signature).search
    with tempfile.TemporaryDirectory() as folder:
        options = replace(job.target.options, seed=job.seed, duration=job.seconds, keep_going=True)
        workloads = WITHOUT_BORROWED if job.method.endswith("guided") else ("all",)
        run = Run("soak", replace(options, out=folder, workload=workloads), lambda _: None)

        def stop_if_found(_: Item) -> None:
            findings = (finding for check in run.checks.checks for finding in check.findings)
            if any(is_it(":".join(finding.key)) for finding in findings):
                run.options.duration = 0.001

        run.listeners.append(stop_if_found)
        if job.method != "soak":
            Explorer(run, assignment).attach()
        run.execute(soak)
        record = Record(Path(folder))
        ready = [each.t - record.info.origin for each in record.events() if isinstance(each, Ready)]
        faults = summarise(record).faults
    found = [fault.found_seconds - ready[0] for fault in faults if is_it(fault.signature)]
    return {
        "name": job.target.name,
        "method": job.method,
        "seed": job.seed,
        "seconds": round(min(found), 1) if found else None,
        "budget": job.seconds,
        "cases": assignment.cases,
        "signatures": [fault.signature for fault in faults],
    }


def report(rows: pd.DataFrame, most: float) -> None:
    """Only a bug and seed that every method has run is counted. A miss counts as `most` seconds."""
    rows["seconds"] = rows.seconds.astype(float).fillna(float("inf"))
    times = rows.pivot(index=["name", "seed"], columns="method", values="seconds").dropna()
    marks = [most / 8, most / 4, most / 2, most]
    found = pd.DataFrame({f"by {mark:g} s": (times <= mark).sum() for mark in marks})
    capped, hits = times.clip(upper=most), times < float("inf")
    found["in all"] = hits.sum()  # A run waits out a hang that has begun.
    print(f"Bugs found, of {len(times)}:", found.assign(mean=capped.mean().round(1)), sep="\n")
    print("\nMean seconds:", capped.groupby("name").mean().round(), sep="\n")
    for one, other in (("guided", "unguided"), ("guided", "soak"), ("hunt", "soak")):
        if {one, other} <= {*capped} and (gaps := capped[one] - capped[other]).any():
            print(f"{one} against {other}: {gaps.mean():+.1f} s, p = {wilcoxon(gaps).pvalue:.3f}")
            wins, losses = (sum(hits[a] & ~hits[b]) for a, b in ((one, other), (other, one)))
            sign = binomtest(wins, wins + losses).pvalue if wins + losses else 1
            print(f"  It alone found {wins}, and the other alone {losses}, p = {sign:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bugs", choices=("planted", "known"))
    parser.add_argument("names", nargs="*")
    parser.add_argument("--out", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--method", action="append", choices=METHODS)
    parser.add_argument("--jobs", type=int, default=1)
    given = parser.parse_intermixed_args()
    targets = {"planted": planted, "known": known}[given.bugs]()
    if unknown := set(given.names) - {target.name for target in targets}:
        parser.error(f"There is no bug named {unknown.pop()}.")
    out = given.out or Path(f"runs/hunting-{given.bugs}.jsonl")
    out.parent.mkdir(parents=True, exist_ok=True)
    out.touch()
    rows = [json.loads(line) for line in out.read_text().splitlines()]
    rows = [row for row in rows if row["budget"] == given.seconds]
    done = {(row["name"], row["method"], row["seed"]) for row in rows}
    jobs = [
        Job(target, method, seed, given.seconds)
        for seed in range(given.seeds)
        for target in targets
        for method in given.method or METHODS
        if target.name in (given.names or [target.name]) and (target.name, method, seed) not in done
    ]
    # A run takes over its process's signals, so each gets a process of its own.
    with multiprocessing.Pool(given.jobs, maxtasksperchild=1) as pool, out.open("a") as file:
        for row in pool.imap_unordered(measure, jobs):
            rows.append(row)
            print(json.dumps(row), file=file, flush=True)
    report(pd.DataFrame(rows), given.seconds)


if __name__ == "__main__":
    main()

"""`replay --boots`: the same record on fresh boots, for the rate at which its fault comes back."""

from analysis.experiment.trial import UNREADY, Arm
from analysis.faults.incidents import UNNAMED
from repro.experiments.jobs import Job
from repro.experiments.pilot import TRIES, never_ready
from repro.experiments.session import Session
from repro.harness.options import Options, SetupError

ARM = "replay"


def run(session: Session, options: Options, boots: int) -> None:
    journal, expected = session.journal, options.expected
    journal.arms, journal.planned = [Arm(name=ARM)], max(boots, journal.planned)
    journal.target = ("crash",) if expected in UNNAMED else (expected,) if expected else ()
    session.save()
    announced = False
    while session.has_time_for(1):
        trials = session.experiment.arms()[0].trials
        ready = sum(trial.verdict != UNREADY for trial in trials)
        if len(trials) - ready >= TRIES:
            # So that the same command tries again, once the cause is mended.
            journal.boots = [b for b in journal.boots if session.experiment.trial(b).counts]
            session.save()
            last = next(trial for trial in trials[::-1] if trial.verdict == UNREADY)
            raise SetupError(never_ready(session, "The server", last))
        if (left := journal.planned - ready) <= 0:
            break
        if ready and not announced:
            session.say(f"{left} more: {session.estimate(left, session.boot_seconds)}.")
            announced = True
        title = f"Boot {ready + 1} of {journal.planned}"
        session.run_one(Job(f"{ARM}-{len(trials) + 1}", options), ARM, len(trials), title)

"""`ab`: a pilot, and then rounds of fresh boots, one of each arm, on one seed a round."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from analysis.experiment import readback
from analysis.experiment.journal import PILOT
from analysis.experiment.trial import UNREADY, Trial, signatures
from analysis.incidents import FATAL, severity
from analysis.wording import counted
from repro.experiments import switches
from repro.experiments.arms import Setup
from repro.experiments.jobs import Job
from repro.experiments.session import Session, budget_for, ends_by_itself
from repro.harness.options import Options, SetupError

TRIES = 3  # To get one boot of a round ready.


def scout(session: Session, base: Options) -> str:
    """Which server the command starts. If it does not say, one short boot does."""
    if server := switches.server_of(base):
        return server
    experiment, journal = session.experiment, session.journal
    scouts = [experiment.trial(boot) for boot in journal.boots if not boot.arm]
    if not (trial := next((t for t in scouts if t.settings.get("dialect")), None)):
        session.say("Booting once, to learn which server this is.")
        options = replace(session.options_of(base, PILOT), stop_at=1, tokens=None, measured=False)
        (done,) = session.pool.run([Job("scout", options)])
        trial = session.note(done, "", PILOT, None)
    assert trial
    if not trial.settings.get("dialect"):
        raise SetupError(_never_ready(session, "The server", trial))
    return str(trial.settings["dialect"])


def _never_ready(session: Session, who: str, trial: Trial) -> str:
    log = session.experiment.folder / trial.folder / "server.log"
    last = log.read_text(errors="replace").strip().split("\n")[-6:] if log.exists() else []
    lines = "".join(f"\n  {line[:300]}" for line in last if line)
    return f"{who} never became ready: {trial.sentence.partition(': ')[2]}{lines}\nSee {log}."


class Runner:
    def __init__(self, session: Session, setups: Sequence[Setup]) -> None:
        self._session, self._journal, self._setups = session, session.journal, setups
        self._base = setups[0].options
        self._journal.arms = [setup.arm for setup in setups]

    def run(self, boots: int, most: int) -> None:
        """`most` is the boots an arm to which an undecided experiment is extended."""
        session, journal = self._session, self._journal
        journal.planned = max(boots, journal.planned)
        session.save()
        for setup in self._setups:
            session.say(f"Arm {setup.arm.name}: {setup.arm.given or 'no further flags'}")
        if not journal.piloted:
            self._pilot()
        self._rounds()
        if (
            journal.planned < most
            and session.experiment.judge().boots_needed
            and session.has_time_for(1)
        ):
            session.say(f"Undecided so far. Extending to {most} boots an arm.")
            journal.planned = most
            self._rounds()

    def _pilot(self) -> None:
        session, journal, base = self._session, self._journal, self._base
        journal.target = base.fault
        if not (base.tokens or ends_by_itself(base)):
            session.say("Pilot: how many tokens does a fault take?")
            trials: list[Trial] = []
            for setup in self._setups:
                trials.append(self._pilot_boot(setup, trials))
                if trials[-1].showing(base.fault or FATAL):
                    break
            journal.target = base.fault or _most_telling(trials)
            seen = [fault.tokens for t in trials if (fault := t.showing(journal.target))]
            lengths = [trial.exposure.generated_tokens for trial in trials if trial.whole]
            unfaulted = min(lengths, default=0) // 100 * 100 or budget_for(0)
            journal.tokens = budget_for(max(seen)) if seen else unfaulted
        journal.piloted = True
        session.save()

    def _pilot_boot(self, setup: Setup, earlier: list[Trial]) -> Trial:
        session, name = self._session, setup.arm.name
        (past,) = (arm.trials for arm in session.experiment.arms(pilots=True) if arm.name == name)
        if trial := next((trial for trial in past if trial.verdict != UNREADY), None):
            return trial
        options = session.piloting(setup.options, PILOT, len(self._setups))
        options = replace(options, fault=options.fault or FATAL)
        if found := [fault.tokens for t in earlier for fault in t.faults if not self._base.fault]:
            options = replace(options, stop_at=budget_for(max(found)))
        for _ in range(TRIES):
            trial = session.run_one(Job(f"pilot-{name}", options), name, PILOT, f"Pilot of {name}")
            assert trial
            if trial.verdict != UNREADY:
                return trial
        assert trial
        raise SetupError(_never_ready(session, f"The arm {name}", trial))

    def _rounds(self) -> None:
        session, journal = self._session, self._journal
        if jobs := self._missing():
            self._announce(len(jobs))
        # The first round alone, so that arms which came out the same cost no more than that.
        if session.pool.width == 1:
            self._boot([(job, owner) for job, owner in jobs if job.team == 0])
        while (jobs := self._missing()) and not readback.read(session.experiment.arms()).voids:
            if not self._boot(jobs):
                session.say("There is no time for another round.")
                break
        if journal.judged < len(journal.boots):
            journal.looks, journal.judged = journal.looks + 1, len(journal.boots)
        session.save()

    def _announce(self, boots: int) -> None:
        session, journal = self._session, self._journal
        budget = journal.tokens or self._base.tokens
        words = f"{counted(boots, 'boot')} to run" + (
            f", of up to {budget:,} tokens" if budget else ""
        )
        pilots = [(b, session.experiment.trial(b)) for b in journal.boots if b.arm and b.folder]
        if served := [(boot, trial.exposure) for boot, trial in pilots if trial.counts]:
            boot, exposure = max(served, key=lambda pair: pair[1].generated_tokens)
            longer = (budget or 0) / max(1, exposure.generated_tokens) if budget else 1
            traffic = min(exposure.seconds * longer, self._base.duration or float("inf"))
            each = max(0, boot.seconds - exposure.seconds) + traffic
            words += f": {session.estimate(boots, each)} if none ends early"
        session.say(
            f"{words}." + (f" Following `{'`, `'.join(journal.target)}`." if journal.target else "")
        )

    def _missing(self) -> list[tuple[Job, str]]:
        """With each job, its arm. The arms take turns at going first."""
        session, journal = self._session, self._journal
        tried = Counter((boot.arm, boot.round) for boot in journal.boots)
        ready = {
            (b.arm, b.round)
            for b in journal.boots
            if session.experiment.trial(b).verdict != UNREADY
        }
        jobs = []
        for number in range(journal.planned):
            turn = number % len(self._setups)
            for setup in (*self._setups[turn:], *self._setups[:turn]):
                name = setup.arm.name
                if (name, number) not in ready and tried[name, number] < TRIES:
                    options = replace(
                        session.options_of(setup.options, number),
                        fault=journal.target or FATAL,
                        stop_at=journal.tokens,
                        measured=self._is_measured,
                    )
                    jobs.append((Job(f"{name}-{number + 1}", options, team=number), name))
        return jobs

    @property
    def _is_measured(self) -> bool:
        """Not where a fault is followed, as the pilot's tokens were those of its own traffic."""
        base = self._base
        own_traffic = base.workload or base.trace or base.prompts
        return not own_traffic and (bool(base.levels) or not self._journal.target)

    def _boot(self, jobs: list[tuple[Job, str]]) -> bool:
        """Whether there was time for all. A round that has begun is finished."""
        session, owners = self._session, {job.name: owner for job, owner in jobs}
        begun, ran = {0, *(boot.round for boot in self._journal.boots)}, 0

        def may_start(job: Job) -> bool:
            if session.has_time_for(-(-len(self._setups) // session.pool.width)):
                begun.add(job.team)
            return job.team in begun

        for done in session.pool.run([job for job, _ in jobs], may_start):
            name, number, ran = owners[done.job.name], done.job.team, ran + 1
            session.note(
                done, name, number, f"{name}, boot {number + 1} of {self._journal.planned}"
            )
            self._require_ready(name)
        return ran == len(jobs)

    def _require_ready(self, name: str) -> None:
        session = self._session
        trials = [
            session.experiment.trial(boot) for boot in self._journal.boots if boot.arm == name
        ]
        if len(trials) >= TRIES - 1 and all(trial.verdict == UNREADY for trial in trials):
            # So that the same command tries again, once the cause is mended.
            self._journal.boots = [boot for boot in self._journal.boots if boot.arm != name]
            session.save()
            raise SetupError(_never_ready(session, f"The arm {name}", trials[-1]))


def _most_telling(trials: list[Trial]) -> tuple[str, ...]:
    """Of the worst kind of fault, one that not every arm showed, if there is such."""
    seen = signatures(trials)
    worst = [signature for signature in seen if severity(signature) == severity(seen[0])]
    apart = [s for s in worst if not all(trial.showing((s,)) for trial in trials)]
    return tuple((apart or worst)[:1])

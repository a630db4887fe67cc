"""`issue.md`: a bug report for the server's maintainers, with private details masked."""

import json
import re
import textwrap
from collections.abc import Callable, Iterator
from urllib.parse import urlsplit

from msgspec.structs import replace

from repro.analysis import wording
from repro.analysis.checks.crash import LOGGED_LEAD
from repro.analysis.checks.registry import FATAL, kind_of
from repro.analysis.faults.listing import Fault
from repro.analysis.privacy import REDACTED, Masker, Redactor, hosts_of, prompts
from repro.analysis.summary import Summary
from repro.client.operations import operation_for
from repro.core.options import Options
from repro.core.profile import Profile
from repro.core.record import REQUESTS, Record, RunInfo
from repro.monitors.logs import fatal_lines
from repro.monitors.logs.lines import QUOTES_A_REQUEST, without_source_folder
from repro.shrink import describe, history, texts
from repro.shrink.state import SCRIPT, Reproducer, Shrink

LOG_BEFORE, LOG_LINES, LINE_CHARS = 14, 45, 300
PASTED_LINES, PASTED_CHARS = 320, 20_000
TITLE_CHARS = 110
# gdb prints these before the backtrace of a server that calls it on its way down.
DEBUGGER_NOISE = re.compile(r"\[New LWP \d+\]|libthread_db|\[Inferior \d+ .* detached\]")
ANSWERED = re.compile(r"A valid request failed [^:]*: (.*)")
_SPECIAL = re.compile(r"[\\`*_\[\]<>|~&$]|(?<!\w)[#@]|(?<=:)(?=//)|(?<=www)(?=\.)")


class Writer:
    """Every text from a record goes through `text`, `code` or `block`."""

    def __init__(self, mask: Masker) -> None:
        self.masked: Callable[[object], str] = lambda value: mask(wording.printable(str(value)))

    def text(self, value: object) -> str:
        """An empty comment keeps an address, a mention or a number from becoming a link."""

        def escaped(match: re.Match[str]) -> str:
            return f"{match[0]}<!---->" if match[0] in ("", "@", "#") else f"\\{match[0]}"

        return _SPECIAL.sub(escaped, " ".join(self.masked(value).split()))

    def code(self, value: object) -> str:
        line = " ".join(self.masked(value).split()) or " "
        fence, pad = _fence(line, 1), " " * ("`" in line)
        return f"{fence}{pad}{line}{pad}{fence}"

    def sentence(self, value: str) -> str:
        """Formats a sentence of our own, in which backticks mark code."""
        parts = wording.with_code(value)
        return "".join(self.code(p) if code else _spaced(p, self.text(p)) for p, code in parts)

    def block(self, value: str, language: str = "text") -> str:
        body = self.masked(value).strip("\n")
        return f"{_fence(body, 3)}{language}\n{body}\n{_fence(body, 3)}"

    def table(self, rows: list[tuple[str, ...]]) -> str:
        """The cells must be Markdown already."""
        lines = (rows[0], tuple("---" for _ in rows[0]), *rows[1:])
        piped = ([re.sub(r"\\?\|", r"\\|", cell) for cell in line] for line in lines)
        return "\n".join(f"| {' | '.join(cells)} |" for cells in piped)


def _spaced(original: str, written: str) -> str:
    return " " * original[:1].isspace() + written + " " * (bool(written) and original[-1].isspace())


def _folded(title: str, body: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def render(record: Record, summary: Summary, fault: Fault, shrink: Shrink) -> str:
    shrink = _redacted(shrink)
    found, soaked = shrink.reproducer, record.info
    info = _where_verified(soaked, found) if found else soaked
    hosts = [*hosts_of(soaked), *hosts_of(info)]
    write = Writer(Masker(hosts, soaked, info, fault, found and found.log))
    parts = [
        f"# {_title(write, fault, found, info)}",
        *_symptom(write, summary, fault, found, soaked),
        *_reproduction(write, info, shrink),
        *(() if found else _failing_request(write, record, fault)),
        *_what_matters(write, summary, fault, shrink),
        *_log(write, fault, found),
        "## Environment",
        _environment(write, info),
        f"Found by repro {write.text(info.version)}. Signature: {write.code(fault.signature)}",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def holds_own_text(shrink: Shrink) -> bool:
    """Whether the script may still hold words of the user's `--trace` or `--prompts`."""
    pieces = (piece for text in _own_texts(shrink) for piece, _ in texts.runs(text))
    return any(len(piece.strip().encode(errors="replace")) >= prompts.OPENING for piece in pieces)


def _own_texts(shrink: Shrink) -> list[str]:
    found = shrink.reproducer
    return list(prompts.texts_in(list(found.trace.bodies))) if found and shrink.own_text else []


def _redacted(shrink: Shrink) -> Shrink:
    """The server may quote the script's prompts, and an earlier release let more secrets in."""
    if (found := shrink.reproducer) is None:
        return shrink
    redact, own = Redactor(commands=[found.command]), _own_texts(shrink)
    said, log = (prompts.without_quotations(redact(text), own) for text in (found.said, found.log))
    found = replace(found, said=said, log=log, command=redact.command(found.command))
    return replace(shrink, reproducer=found)


def _fatal_line(log: list[str]) -> fatal_lines.Fatal | None:
    reader = fatal_lines.FatalReader()
    for number, line in enumerate(log):
        reader.feed(number, line)
    return reader.current


def _logged(fault: Fault, found: Reproducer | None) -> str:
    """Returns the line that the server died with, under the script if there is one."""
    if not fault.summary.startswith(LOGGED_LEAD):
        return ""
    fatal = found and _fatal_line(found.log.split("\n"))
    return without_source_folder(fatal.text) if fatal else fault.summary.removeprefix(LOGGED_LEAD)


def _title(write: Writer, fault: Fault, found: Reproducer | None, info: RunInfo) -> str:
    server, name = wording.server_name(info), wording.fault_name([fault.kind])
    logged = _logged(fault, found)
    if fault.kind == "error" and (answered := ANSWERED.match(fault.summary)):
        logged = answered[1]
    elif fault.kind in ("conformance", "protocol"):
        logged = fault.signature.partition(":")[2]
    cause = textwrap.shorten(
        write.masked(logged), TITLE_CHARS, placeholder=" …", break_long_words=False
    )
    when = ""
    if found:
        looped = max(hit.rounds for hit in found.hits) > 1
        at_once = " at once" * (found.trace.concurrency == found.trace.requests > 1)
        when = f" {'in a loop of' if looped else 'after'} "
        when += wording.counted(found.trace.requests, "request") + at_once
    title = f"{server}: {name}{when}" if server else f"{name[0].upper()}{name[1:]}{when}"
    return write.text(title) + (cause and f": {write.code(cause)}")


def _symptom(
    write: Writer, summary: Summary, fault: Fault, found: Reproducer | None, soaked: RunInfo
) -> Iterator[str]:
    yield "## Symptom"
    line = _logged(fault, found)
    said = f"It logged:\n\n{write.block(line)}" if line else write.text(fault.summary)
    tokens = wording.counted(fault.location.generated_tokens, "generated token")
    traffic = "the reporter's traffic" if soaked.users_workloads else "mixed test traffic"
    when = f" after {tokens} of {traffic}" * (kind_of(fault.kind).lasting and found is None)
    yield f"{write.sentence(wording.happened(fault.kind))}{when}. {said}"
    if found is None:  # With a script, its own results say more.
        yield write.text(fault.impact.words)
    for entry in fault.evidence:
        if entry.source in ("kernel", "nvml") and entry.meaning:
            yield f"{write.code(entry.text)}\n{write.text(entry.meaning)}"
            break
    if sides := fault.reply_diff:
        rows = [(write.text(s.how), write.code(s.text)) for s in (sides.subject, sides.reference)]
        yield write.table([("Reply", "Text"), *rows])
    if summary.workaround and summary.needs and summary.needs.fault == fault.signature:
        yield f"**Workaround.** {write.sentence(summary.workaround)}"


def _reproduction(write: Writer, info: RunInfo, shrink: Shrink) -> Iterator[str]:
    found = shrink.reproducer
    yield "## To reproduce"
    if command := describe.command(info.options):
        yield "Start the server:"
        yield write.block(command, "sh")
    if found is None:
        seed = f" with seed {info.seed}" if info.seed is not None else ""
        yield f"A soak{seed} found it. There is no verified script. {write.text(shrink.obstacle)}"
        return
    port = re.search(r":\d+(?=/|$)", found.url) if found.command else None
    url = f"http://localhost{port[0] if port else ':8000'}"
    yield (
        f"Run {write.code(f'python3 {SCRIPT} {url}')}. It needs only the standard library, and "
        f"sends {describe.sends(found)}. It exits 1 when the fault shows, and 0 when not."
    )
    yield f"**Rate:** {describe.rate(found)}. It then prints:"
    yield write.block(f"FAULT: {found.said}")
    source = found.source
    short = found.lines <= PASTED_LINES and len(source) <= PASTED_CHARS
    if holds_own_text(shrink):
        why = "it may hold text from the reporter's own traffic"
        yield f"{write.code(SCRIPT)} is not pasted, as {why}."
    elif source and short and write.masked(source) == source:
        yield _folded(SCRIPT, write.block(source, "python"))
    else:
        why = "it holds an address or a path" if short else "it is long"
        why = why if source else "it was edited"
        yield f"{write.code(SCRIPT)} is attached and not pasted, as {why}."


def _failing_request(write: Writer, record: Record, fault: Fault) -> Iterator[str]:
    """With no script, the request that met the fault is the best lead."""
    info, number = record.info, fault.location.request
    subject = next((e for e in history.before(record, fault) if e.id == number), None)
    if subject is None:
        return
    profile, where = info.profile or Profile(), f"request {number} in {write.code(REQUESTS)}"
    # A control repeats another request, which may be one of the user's.
    if subject.workload in info.users_workloads or (subject.control and info.users_workloads):
        yield f"The fault showed in {where}. It is not pasted, as it may hold the reporter's text."
        return
    operation = operation_for(subject.request, profile)
    body = operation.body | (info.options.extra_body or {})
    text = json.dumps({"model": profile.model} | body, ensure_ascii=False)
    if len(text) > PASTED_CHARS:
        yield f"The fault showed in {where}. It is not pasted, as it is long."
    else:
        yield f"The fault showed in this request to {write.code(operation.endpoint)}:"
        yield write.block(text, "json")


def _what_matters(write: Writer, summary: Summary, fault: Fault, shrink: Shrink) -> Iterator[str]:
    yield "## What matters and what does not"
    if (needs := summary.needs) and needs.fault == fault.signature:
        rows = [("as above", f"{needs.faulted} of {needs.boots}", "")]
        rows += [
            (
                write.sentence(need.how),
                f"{need.faulted} of {need.boots}"
                + f", in {need.tokens:,} tokens" * (need.tokens > 0 == need.faulted),
                write.sentence(
                    f"{need.feature_words}: {need.verdict}" + f"; {need.note}" * bool(need.note)
                ),
            )
            for need in needs.features
        ]
        traffic = "the script" if needs.by_script else "the traffic that found it"
        yield f"Fresh boots under {traffic}, with one thing changed at a time:"
        yield write.table([("Server", "Boots with the fault", "Finding"), *rows])
    else:
        yield "No server flag was varied."
    named = [c.sentence for c in summary.correlations if c.fault == fault.signature and c.named]
    yield "\n".join(f"- {write.sentence(line)}" for line in [*describe.lessons(shrink), *named])


def _log(write: Writer, fault: Fault, found: Reproducer | None) -> Iterator[str]:
    """Quotes the log from a little before its fatal line, or else its end."""
    own = found.log if found else ""
    lines = (own or fault.excerpts.get("log_tail", "")).split("\n")
    lines = [line for line in lines if line.strip() and not QUOTES_A_REQUEST.search(line)]
    lines = [line for line in lines if not DEBUGGER_NOISE.search(line)]
    start = len(lines) - (LOG_LINES if fault.kind in FATAL else LOG_BEFORE)
    if fatal := _fatal_line(lines):
        start = min(fatal.line - LOG_BEFORE, max(start, fatal.line - 2 * LOG_BEFORE))
    if shown := lines[max(0, start) :][:LOG_LINES]:
        yield f"## The server's log, {'under the script' if own else 'in the soak'}"
        yield write.block("\n".join(write.masked(line)[:LINE_CHARS] for line in shown))
    if stacks := fault.excerpts.get("stacks"):
        yield _folded("Python stacks", write.block(write.masked(stacks)[:8000]))


def _environment(write: Writer, info: RunInfo) -> str:
    facts = info.server | info.flags | ({} if info.remote else info.hardware)
    rows = [
        (write.text(wording.label(name)), write.text(wording.setting(value)))
        for name, value in facts.items()
        if name not in ("host", "python") and value not in (None, "")
    ]
    return write.table([("Setting", "Value"), *rows])


def _where_verified(info: RunInfo, found: Reproducer) -> RunInfo:
    """The soak's preflight learned more, which holds if the server is the same."""
    was = describe.command(info.options), info.options.url or "", info.server.get("version")
    if was == (found.command, found.url, found.server.get("version")):
        return info
    host = urlsplit(found.url.replace(f"{REDACTED}@", "")).hostname
    return replace(
        info,
        options=Options(launch=found.command or None, url=found.url or None),
        server=found.server,
        flags=found.flags,
        hardware=found.hardware,
        remote=host not in (None, "localhost", "127.0.0.1", "::1"),
    )

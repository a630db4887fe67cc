"""`--prompts`: the user's prompts, each sent once, with their expected answers if there are any."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from workloads.files import saved
from workloads.files.saved import Entry, InputError
from workloads.kit import probes
from workloads.types import Json, Plan, Request, Waves

QUESTIONS = ("prompt", "question", "problem", "instruction", "query", "input", "text", "prompts")
ANSWERS = ("expected", "expected_answer", "answer", "target", "reference", "label", "output")
REPLY_TOKENS = 512
PARITY_PROMPTS = 64  # The first ones, which are asked with logprobs when runs are compared.
LETTERS = "ABCDEFGHIJ"
_CALCULATOR = re.compile(r"<<[^<>]*>>")  # GSM8K's annotations.


@dataclass(frozen=True)
class Prompt:
    question: str
    answer: str = ""  # As an example shows it, with any working.
    history: tuple[Json, ...] = ()  # The messages before the question.

    @property
    def expected(self) -> str:
        return self.answer.rpartition("####")[2].strip()


@dataclass(frozen=True)
class Prompts:
    examples: list[Prompt]
    prompts: list[Prompt]

    def waves(self, plan: Plan, raw: bool) -> Waves:
        for level in plan.levels or (0,):
            waiting = self._requests(plan, raw, level)
            lanes = min(level or plan.concurrency, len(self.prompts))
            yield [probes.in_turn(waiting) for _ in range(lanes)]

    def _requests(self, plan: Plan, raw: bool, level: int) -> Iterator[Request]:
        for number, prompt in enumerate(self.prompts):
            request = self._request(plan, prompt, raw)
            # Uncached, or each level would be answered from the one before.
            request.level, request.cold = level, bool(level)
            if plan.compared and number < PARITY_PROMPTS:
                request.logprobs = plan.profile.raw_logprobs if raw else plan.profile.logprobs
            yield request

    def _request(self, plan: Plan, prompt: Prompt, raw: bool) -> Request:
        usual = REPLY_TOKENS * (4 if plan.profile.reasons_first and not raw else 1)
        request = Request(
            max_tokens=plan.max_tokens or min(usual, plan.context // 4),
            params={"temperature": 0, "seed": 0},
            tag="prompt",
            expect=prompt.expected,
        )
        shots = [(e.question, _CALCULATOR.sub("", e.answer)) for e in self.examples]
        if not raw:
            turns = [
                {"role": role, "content": text}
                for shot in shots
                for role, text in zip(("user", "assistant"), shot, strict=True)
            ]
            system = [m for m in prompt.history if m.get("role") == "system"]
            earlier = [m for m in prompt.history if m.get("role") != "system"]
            request.messages = [
                *system,
                *turns,
                *earlier,
                {"role": "user", "content": prompt.question},
            ]
        elif shots:
            solved = "".join(
                f"Question: {question}\nAnswer: {answer}\n\n" for question, answer in shots
            )
            request.prompt = f"{solved}Question: {prompt.question}\nAnswer:"
            request.params["stop"] = ["\nQuestion:"]
        else:
            request.prompt = "\n\n".join(
                [*(str(m.get("content")) for m in prompt.history), prompt.question]
            )
        length = len(str(request.prompt or request.messages))
        request.prompt_estimate = round(length * plan.profile.tokens_per_char)
        return request


def load(path: Path, shots: int) -> Prompts:
    """The first `shots` records are the examples, and are not asked."""
    entries = _entries(path, saved.read_text(path))
    prompts = list(map(_prompt, entries))
    if len(prompts) <= shots:
        after = f" after the {shots} that --shots takes" if shots else ""
        raise InputError(f"{path} has no prompts{after}.")
    for entry, example in zip(entries, prompts[:shots], strict=False):
        if not example.answer:
            raise entry.error("--shots takes this record as an example, but it has no answer")
    return Prompts(prompts[:shots], prompts[shots:])


def _entries(path: Path, text: str) -> list[Entry]:
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    if (
        re.match(r'[\s\x1e]*(\[\s*[\]{"]|\{\s*["}])', text)
        or {".json", ".jsonl", ".ndjson"} & suffixes
    ):
        return list(saved.json_entries(path, text))
    tabular = bool({".csv", ".tsv"} & suffixes)
    # In a text file only the first line can be a header, as any other is a prompt.
    first = text.lstrip().partition("\n")[0]
    names = re.fullmatch(r'\s*"?[\w-]*(?: [\w-]+)?"?\s*(?:[,;|\t]\s*"?[\w-]*"?\s*)*', first)
    plain = ".txt" in suffixes and " " in first.strip()
    if tabular or (names and not plain and saved.table_entries(path, first, QUESTIONS) is not None):
        if (rows := saved.table_entries(path, text, QUESTIONS)) is not None:
            return rows
        raise InputError(
            f"{path} needs a header with one of these columns: {', '.join(QUESTIONS[:-1])}."
        )
    lines = enumerate(text.split("\n"), 1)
    return [Entry(path, number, line.strip()) for number, line in lines if line.strip()]


def _prompt(entry: Entry) -> Prompt:
    value = {"prompt": entry.value} if isinstance(entry.value, str) else entry.value
    if not isinstance(value, dict):
        raise entry.error("a record is a text, or an object with a `prompt` or `question`")
    fields = {saved.column_name(key): field for key, field in value.items() if field is not None}
    answer = next((fields[key] for key in ANSWERS if key in fields), "")
    if isinstance(answer, list | dict):
        raise entry.error("its answer must be one text or number")
    answer = answer.strip() if isinstance(answer, str) else json.dumps(answer)
    match fields:
        case {"messages": [*history, {"role": "user", "content": str(question)}]}:
            if all(isinstance(message, dict) for message in history):
                return Prompt(question, answer, tuple(history))
        case {"instruction": str(task), "input": str(given)} if task.strip() and given.strip():
            return Prompt(f"{task.strip()}\n\n{given.strip()}", answer)
    found = next((fields[key] for key in QUESTIONS if key in fields), None)
    if not isinstance(found, str) or not found.strip():
        raise entry.error(
            "it has no text in `prompt` or `question`, nor `messages` that end with the user's"
        )
    parts = [str(fields.get("context", "")).strip(), found.strip()]
    if isinstance(choices := fields.get("choices"), list) and 0 < len(choices) <= len(LETTERS):
        parts.append("\n".join(f"{a}. {b}" for a, b in zip(LETTERS, choices, strict=False)))
        if type(fields.get("answer")) is int and answer in map(str, range(len(choices))):
            answer = LETTERS[int(answer)]
    return Prompt("\n\n".join(filter(None, parts)), answer)

"""Tools: each `tool_choice`, the schemas of MCP servers, and the histories that agents build."""

import json
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from repro.core.profile import Profile
from repro.core.reply import Choice, Reply
from repro.core.request import Json, Request, reply_limit
from repro.workloads.features.feature import Feature, Group, Way, Ways
from repro.workloads.features.json_prefix import misfit
from repro.workloads.features.trial import (
    BROKEN,
    IGNORED,
    UNTESTED,
    WORKS,
    Trial,
    changed,
    limited,
    may_stop_early,
    whole,
)
from repro.workloads.kit import probes
from repro.workloads.text.prompts import BY_NAME

CALL_TOKENS = 40
ASK = "Open src/billing/queue.py and tell me what it does."
ASK_FOR_TWO = "Open both src/billing/queue.py and src/search/index.py."
READ_FILE = BY_NAME["read_file"].schema


def _tool(name: str, parameters: Json | None, **more: object) -> Json:
    schema = {} if parameters is None else {"parameters": parameters}
    function = {"name": name, "description": "Does it.", **schema, **more}
    return {"type": "function", "function": function}


def _with(**properties: object) -> Json:
    return {"type": "object", "properties": properties}


SET_MODE = _tool(
    "set_mode",
    _with(mode={"enum": ["on", "off"]}) | {"required": ["mode"], "additionalProperties": False},
    strict=True,
)
MCP_TOOLS = (
    [_tool("list_all", _with()), _tool("ping", {"type": "object"}), _tool("now", None)],
    [_tool("mcp__files__put-item", _with(value={}, tag={"type": ["string", "null"]}, extra=True))],
    [
        _tool(
            "edit",
            _with(
                edits={
                    "type": "array",
                    "items": _with(old={"type": "string"}, type={"const": "x"}),
                },
                limit={"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
                level={"type": "integer", "enum": [1, 2]},
                env={"type": "object", "additionalProperties": {"type": "string"}},
                any_items={"type": "array"},
            ),
        )
    ],
    [
        _tool(
            "query",
            _with(where={"$ref": "#/$defs/Filter"}, at={"type": "string", "format": "date-time"})
            | {
                "$schema": "http://json-schema.org/draft-07/schema#",
                "$defs": {
                    "Filter": _with(all={"type": "array", "items": {"$ref": "#/$defs/Filter"}})
                },
            },
        )
    ],
)


def functions_in(body: Json) -> dict[str, Json]:
    tools = body.get("tools") if isinstance(body.get("tools"), list) else []
    functions = (tool.get("function", tool) for tool in tools or [] if isinstance(tool, dict))
    return {str(each.get("name")): each for each in functions if isinstance(each, dict)}


def fault_in_calls(choice: Choice, named: bool) -> str:
    calls, reason = choice.tool_calls, choice.finish_reason
    if reason == "tool_calls" and not calls:
        return "A reply has the finish reason `tool_calls`, and no call"
    if reason not in ("stop", "tool_calls"):
        return ""
    if not all(call.id and call.name for call in calls):
        return "A tool call has no id or no name"
    if len({call.id for call in calls}) < len(calls):
        return "Two tool calls have the same id"
    if calls and reason == "stop" and not named:
        return "A reply with a tool call has the finish reason `stop`"
    return ""


def has_whole_calls(body: Json, reply: Reply) -> str | None:
    if not any(
        choice.tool_calls or choice.finish_reason == "tool_calls" for choice in reply.choices
    ):
        return None
    # OpenAI itself ends a forced call with `stop`.
    forced = body.get("tool_choice") not in (None, "auto") or may_stop_early(body)
    cut = 0 < reply_limit(body) <= (reply.completion_tokens or 0) and not reply.other_choices
    if cut and reply.finish_reason == "tool_calls" and reply.tool_calls:
        arguments = reply.tool_calls[-1].arguments
        if arguments and misfit(arguments, {}, False) and not misfit(arguments, {}, True):
            return "A call that the limit cut off has the finish reason `tool_calls`"
    return max(fault_in_calls(choice, forced) for choice in reply.choices)


def calls_nothing(body: Json, reply: Reply) -> str | None:
    if body.get("tool_choice") != "none":
        return None
    return "With `tool_choice` at `none`, a reply calls a tool" if reply.tool_calls else ""


def calls_as_told(body: Json, reply: Reply, name: str | None) -> str | None:
    """A call that was cut short may have been dropped, or left as text."""
    if reply.finish_reason not in ("stop", "tool_calls") or may_stop_early(body):
        return None
    if reply.declined:
        return None
    if not reply.tool_calls:
        return f"A call was demanded, and the reply has none: {reply.text!r:.80}"
    for call in reply.tool_calls:
        function = functions_in(body).get(call.name)
        if function is None or name not in (None, call.name):
            return f"A reply calls {call.name!r:.40}, which `tool_choice` does not allow"
        schema = function.get("parameters") if function.get("strict") else {}
        cut = (reply.completion_tokens or 0) >= (reply_limit(body) or 1 << 30)
        if wrong := misfit(call.arguments or "{}", schema, cut):
            return f"A forced call's arguments do not fit, as {wrong}: {call.arguments!r:.80}"
    return ""


def calls_some_tool(body: Json, reply: Reply) -> str | None:
    return calls_as_told(body, reply, None) if body.get("tool_choice") == "required" else None


def calls_the_named_tool(body: Json, reply: Reply) -> str | None:
    choice = body.get("tool_choice")
    if not (isinstance(choice, dict) and choice.get("type") == "function"):
        return None
    function = choice.get("function") or choice
    return calls_as_told(body, reply, function.get("name")) if isinstance(function, dict) else None


def calls_once(body: Json, reply: Reply) -> str | None:
    if body.get("parallel_tool_calls") is not False or not reply.tool_calls:
        return None
    count = len(reply.tool_calls)
    return f"With `parallel_tool_calls` off, a reply has {count} calls" if count > 1 else ""


def try_tools(plain: Json, used: list[Json]) -> Trial:
    before, reply = (yield limited(plain, 1)).prompt_tokens, (yield used[0])
    if before and reply.prompt_tokens and reply.prompt_tokens < before + 10:
        return IGNORED, "The prompt does not grow by the tools, so the chat template may lack them"
    return WORKS, ""


def try_streamed_and_whole(plain: Json, used: list[Json]) -> Trial:
    """The last requests end in the middle of the call."""
    yield used[0]
    reply = yield whole(used[0])
    if reply.tool_calls and (tokens := reply.completion_tokens or 0) > 6:
        yield limited(used[0], tokens - 3)
        yield whole(limited(used[0], tokens - 4))
    for request in used[1:]:  # noqa: UP028 (`yield from` would send the replies on)
        yield request
    return WORKS, ""


def try_restraint(plain: Json, used: list[Json]) -> Trial:
    """It only shows if the model would otherwise make the calls that it is told not to."""
    told = yield used[0]
    free = yield changed(used[0], tool_choice=None, parallel_tool_calls=None)
    if len(free.tool_calls) <= len(told.tool_calls):
        return UNTESTED, "it was accepted, but the model makes no such calls by itself"
    return WORKS, ""


def _offering(
    request: Request,
    tools: Sequence[Json],
    ask: str = ASK,
    tokens: int = CALL_TOKENS,
    **fields: object,
) -> Request:
    asked = probes.with_text(request, ask) if probes.text_of(request) else request
    return replace(
        probes.with_params(asked, fields),
        tools=list(tools),
        logprobs=0,  # llama.cpp refuses logprobs in a stream with tools.
        code_word="",
        max_tokens=request.max_tokens + tokens * (request.max_tokens > 5),
        prompt_estimate=request.prompt_estimate + len(json.dumps(tools)) // 2,
    )


def _after_calls(request: Request, arguments: Sequence[str], result: object) -> Request:
    """The history ends with the results of calls that had these arguments."""
    calls = [
        {
            "id": f"call0000{at}",
            "type": "function",
            "function": {"name": "read_file", "arguments": each},
        }
        for at, each in enumerate(arguments)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": result} for call in calls]
    request = _offering(request, [READ_FILE], tokens=0)
    said = {"role": "assistant", "content": None, "tool_calls": calls}
    return replace(request, messages=[*request.messages, said, *results])


def _if_it_has_tools(*ways: Way) -> Ways:
    def find(profile: Profile) -> Sequence[Way] | str:
        return ways if profile.tools else "tools do not work"

    return find


def _feature(name: str, *ways: Way, **more: object) -> Feature:
    usual = {"ways": _if_it_has_tools(*ways), "owns": ("tools",), "steers": True}
    return Feature(name, Group.TOOLS, **usual | more)  # type: ignore[arg-type]


PATHS = [json.dumps({"path": path}) for path in ("src/billing/queue.py", "src/naïve 你好.py")]
FORCED = {"trial": try_streamed_and_whole, "owns": ("tools", "grammar")}
NAMED = {"type": "function", "function": {"name": "set_mode"}}
_offering_two = partial(_offering, tools=[READ_FILE, SET_MODE])
FEATURES = (
    # Whether tools reach the model is up to its chat template, and so no fault of the server's.
    _feature(
        "tools",
        ways=lambda profile: [_offering_two] if profile.chat else "the server takes no chats",
        trial=try_tools,
        promised=False,
    ),
    _feature(
        "tool call format",
        _offering_two,
        partial(_offering_two, ask=ASK_FOR_TWO, tokens=2 * CALL_TOKENS),
        trial=try_streamed_and_whole,
        rule=has_whole_calls,
        violated=BROKEN,
        combines=False,
    ),
    _feature(
        "tool_choice none",
        partial(_offering_two, tool_choice="none"),
        trial=try_restraint,
        rule=calls_nothing,
    ),
    _feature(
        "tool_choice required",
        partial(_offering, tools=[SET_MODE], ask="Hello.", tool_choice="required"),
        rule=calls_some_tool,
        **FORCED,
    ),
    _feature(
        "named tool_choice",
        partial(_offering_two, tool_choice=NAMED),
        rule=calls_the_named_tool,
        **FORCED,
    ),
    _feature(
        "parallel_tool_calls",
        *(
            partial(
                _offering_two, ask=ASK_FOR_TWO, tokens=2 * CALL_TOKENS, parallel_tool_calls=each
            )
            for each in (False, True)
        ),
        trial=try_restraint,
        rule=calls_once,
    ),
    _feature("MCP schemas", *(partial(_offering, tools=each, tokens=0) for each in MCP_TOOLS)),
    _feature(
        "parallel calls in history",
        partial(_after_calls, arguments=PATHS, result="def accept(order): ..."),
        partial(_after_calls, arguments=PATHS[:1], result=[{"type": "text", "text": "pass"}]),
        owns=("tools", "last message"),
    ),
    _feature(
        "failed call in history",
        partial(_after_calls, arguments=["{}"], result='{"error": "`path` is required"}'),
        partial(_after_calls, arguments=PATHS[:1], result=""),
        owns=("tools", "last message"),
    ),
    _feature(
        "cut-off call in history",
        partial(_after_calls, arguments=[PATHS[0][:-8]], result="The arguments are not JSON."),
        partial(_after_calls, arguments=[""], result="The arguments are missing."),
        owns=("tools", "last message"),
    ),
)

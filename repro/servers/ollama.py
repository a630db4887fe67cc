"""Ollama."""

import re

from repro.servers.dialect import (
    Dialect,
    LogRules,
    RouteCall,
    SettingKeys,
    SettingPhrase,
    SettingRules,
    as_name,
    first_group,
)
from repro.servers.llamacpp import PROMPT_CACHE_MIB


def _prompt_cache_mib(version: str) -> int:
    """From 0.25 on, Ollama runs llama-server with its defaults."""
    older = re.match(r"v?0\.([0-9]|1[0-9]|2[0-4])\.", version)
    return 0 if older else PROMPT_CACHE_MIB


def _context_of_one_slot(match: re.Match[str]) -> int:
    """The size in a runner's command covers all of its slots."""
    slots = re.search(r" (?:-np|--parallel) ([1-9]\d{0,5})", match.string)
    return int(match[1]) // (int(slots[1]) if slots else 1)


DIALECT = Dialect(
    "ollama",
    title="Ollama",
    precedence=4,
    owned_by="ollama",
    front_page="Ollama is running",
    info_routes=("/api/version", "/api/ps"),
    unload=[RouteCall("/api/generate", {"keep_alive": 0})],
    variants={
        "slots": ["OLLAMA_NUM_PARALLEL=2", "OLLAMA_NUM_PARALLEL=4"],
        "small cache": ["OLLAMA_CONTEXT_LENGTH=2048"],
        "attention": ["OLLAMA_FLASH_ATTENTION=1", "OLLAMA_FLASH_ATTENTION=0"],
        "engine": ["OLLAMA_NEW_ENGINE=1"],
        "shared cache": ["OLLAMA_MULTIUSER_CACHE=1"],
    },
    documented_gaps=dict.fromkeys(
        (
            "n",
            "logit_bias",
            "echo",
            "logprobs",
            "max_completion_tokens",
            "tool_choice none",
            "tool_choice required",
            "named tool_choice",
            "parallel_tool_calls",
        ),
        "Ollama's page on OpenAI compatibility does not list it as supported",
    ),
    cuts_off_repeats=True,
    cuts_prompts=True,
    kills_its_runners=True,
    compiles_kernels=False,
    low_precision=True,
    prompt_cache_mib=_prompt_cache_mib,
    program=r"ollama serve\b",
    settings=SettingRules(
        keys=(SettingKeys("quantization", "quantization_level", as_name),),
        phrases=(
            SettingPhrase("version", r"Listening on \S+ \(version ([^)]+)\)", first_group),
            SettingPhrase(
                "max_context",
                r'msg="starting (?:llama[- ]server|runner)".* (?:-c|--ctx-size) (\d{1,12})',
                _context_of_one_slot,
            ),
        ),
    ),
    log=LogRules(
        announcements=[
            r"llama[- ](?:server|runner) terminated|process has terminated",
            r"process no longer running|model runner has unexpectedly stopped",
        ],
        understated=[r"runner process no longer running"],
        starting=[r'msg="(?:server config|starting)'],
        serving=[r"runner started in|applying backoff"],
    ),
)

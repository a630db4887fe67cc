"""llama.cpp's `llama-server`. Ollama logs many of the same lines, since it is built on it."""

from repro.servers.dialect import (
    CRASH_STATUS,
    Dialect,
    LogRules,
    MetricRules,
    RouteCall,
    SettingKeys,
    SettingPhrase,
    SettingRules,
    Settings,
    Switch,
    as_count,
    as_name,
    first_group,
)

PROMPT_CACHE_MIB = 8192  # This is the default of `--cache-ram`.
_SLOT_FILE = {"filename": "repro-slot.bin"}  # It is written into `--slot-save-path`.
# GGML_ABORT prints its file and line, and then any message. Compilers add a column, and the
# libraries that log in this shape name their files `.cc`.
_GGML_ABORT = (
    r"^(?:(?:\S*|(?:/|[A-Z]:\\)[^:]*)[/\\][\w.-]+|(?:ggml|llama)[\w-]*)"
    r"\.(?:c|cpp|cu|cuh|h|hpp|inc|m|mm):\d+: (?!\[?(?i:\w*warn|note|info|debug)|In )\S"
)


def _from_document(document: object) -> Settings:
    match document:
        case {"default_generation_settings": {"n_ctx": int(per_slot)}} if as_count(per_slot):
            return {"max_context": per_slot}
    return {}


DIALECT = Dialect(
    "llamacpp",
    title="llama.cpp",
    precedence=3,
    owned_by="llamacpp",
    info_routes=("/props",),
    full_length=lambda _: {"ignore_eos": True},
    running_counts={"timings_per_token": True},
    cold_switches=("cache_prompt",),
    adapters_route="/lora-adapters",
    adapter_fields=lambda entry: (
        {"lora": [{"id": entry["id"], "scale": 1.0}]} if "path" in entry and "id" in entry else {}
    ),
    save_and_restore=[
        RouteCall("/slots/0?action=save", _SLOT_FILE),
        RouteCall("/slots/0?action=erase"),
        RouteCall("/slots/0?action=restore", _SLOT_FILE),
    ],
    first_slot={"id_slot": 0},
    compiles_kernels=False,
    low_precision=True,
    prompt_cache_mib=lambda _: PROMPT_CACHE_MIB,
    error_explanations={
        "Context size has been exceeded": (
            "llama.cpp's slots share one pool (-kvu, the default without -np), so requests that "
            "each fit can fail together."
        ),
        "Failed to parse input": (
            "llama.cpp answers so when it cannot parse its model's output, such as invalid UTF-8."
        ),
    },
    program=r"llama-server\b|llama\.cpp:server",
    switches={
        "prefix-caching": Switch(off="--no-cache-prompt"),
        "drafts": Switch(
            own=r"--spec-[\w-]+|--draft[\w-]*|-md|--model-draft|-hfd|--hf-repo-draft",
            example="--spec-type ngram-simple",
        ),
        "cuda-graphs": Switch(off="GGML_CUDA_DISABLE_GRAPHS=1"),
    },
    variants={
        "drafts": [
            f"--spec-type ngram-{kind}" for kind in ("simple", "map-k", "map-k4v", "mod", "cache")
        ],
        "slots": ["-np 1", "-np 3", "-np 4 -kvu"],
        "prefill chunk": ["-b 64 -ub 16", "-b 256 -ub 256"],
        "small cache": ["-c 2048"],
        "context shift": ["--context-shift"],
        "attention": ["-fa on", "-fa off"],
        "whole window": ["--swa-full"],
        "checkpoints": ["--ctx-checkpoints 0", "--ctx-checkpoints 2"],
        "prompt cache": ["--cache-ram 0", "--cache-ram 1"],
        "batching": ["--no-cont-batching"],
        "sampling": ["--backend-sampling"],
    },
    expected_faults={"-np 4 -kvu": "error:Context size"},
    size_flags={"prefill_chunk": "-b --batch-size", "max_sequences": "-np --parallel"},
    settings=SettingRules(
        keys=(
            SettingKeys("max_sequences", "total_slots"),
            SettingKeys("version", "build_info", as_name),
        ),
        phrases=(
            SettingPhrase("version", r"^build(?:_info)?: (b?\d+\S*)", first_group),
            SettingPhrase("max_context", r"\bn_ctx_(?:slot|seq|per_seq) *= (\d{1,12})"),
            SettingPhrase("max_context", r"new slot, n_ctx = (\d{1,12})"),
            SettingPhrase(
                "prompt_cache_mib", r"prompt cache is enabled, size limit: (\d{1,12}) MiB"
            ),
            SettingPhrase("prompt_cache_mib", r"prompt cache is disabled", lambda _: 0),
            SettingPhrase(
                "prompt_cache_mib",
                r"prompt cache is enabled, size limit: no limit",
                lambda _: 1 << 30,
            ),
            SettingPhrase("max_sequences", r"\bn_slots = (\d{1,12})"),
            SettingPhrase(
                "prefill_chunk", r"llama_(?:context|new_context_with_model): n_batch *= (\d{1,12})"
            ),
            SettingPhrase(
                "quantization",
                r"(?:print_info: file type|print_meta: model ftype) *= (.+)",
                first_group,
            ),
        ),
        from_document=_from_document,
    ),
    metrics=MetricRules(
        {
            "running": "requests_processing",
            "waiting": "requests_deferred",
            "generated_tokens": "tokens_predicted_total",
            "steps": "n_decode_total",
        },
        enabled_by="--metrics",
    ),
    log=LogRules(
        fatal={
            "device_lost": [r"ggml_vulkan: device lost"],
            "out_of_memory": [
                r"memory allocation of size \d+ failed",
                r"(?:unable|failed) to allocate (?:\w+ )?buffer",
            ],
            "cuda_error": [
                r"kernel \w+ has no device code",
                r"^(?:SYCL|CANN) error: |command buffer \d+ failed with status",
            ],
            "assertion": [r"GGML_ASSERT(?:\(.*\)(?: failed|: )|: )", _GGML_ABORT],
        },
        announcements=[
            r"exiting due to model loading error|^main: error: unable to load model",
            r"^#\d+ +0x[0-9a-f]+ in ggml_abort ",
        ],
        worker_deaths=[
            rf"instance name=\S+ exited with status {CRASH_STATUS}",  # The router logs this.
            r"process exited but not StateStopping",  # llama-swap logs this.
        ],
        # An abort can land behind the level of a line that the logging thread had begun.
        understated=[rf"(?=^/){_GGML_ABORT}"],
        harmless=[r"pinned memory"],
        unit_names=["llama"],
        starting=[r"^build(?:_info)?: |llama_model_loader: loaded meta"],
        serving=[r"is listening on|retrying without"],
        alive=[r"eval time ="],
        stopping=[r"force-killing model inst"],
        statistics=[r"eval time|[Aa]ccept"],
        load={
            "prompt_tokens": r"prompt eval time =.*?/ *#N tokens",
            "prompt_tps": r"prompt eval time =.*?#N tokens per second",
            "generated_tokens": r"(?<!prompt )eval time =.*?/ *#N (?:tokens|runs)",
            "generation_tps": r"(?<!prompt )eval time =.*?#N tokens per second",
        },
        acceptance={
            "mean_length": r"mean len = *#N",
            "accepted": r"#N accepted /",
            "drafted": r"/ *#N generated\)",
            "rate": r"draft acceptance(?: rate)? = #N",
        },
    ),
)

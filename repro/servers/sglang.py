"""SGLang."""

from repro.servers.dialect import (
    Dialect,
    LogRules,
    MetricRules,
    Pairs,
    RouteCall,
    SettingKeys,
    SettingPhrase,
    SettingRules,
    Settings,
    SideEffect,
    Switch,
    as_count,
    as_inverse,
    as_name,
    graph_mode,
    zero_if_none,
)

_GRAPH_MODE = "cuda_graph_backend_decode"
_MAMBA_CACHE, _MAMBA_INTERVAL = "uses_mamba_radix_cache", "mamba_track_interval"


def _derive(pairs: Pairs) -> Settings:
    found, first = graph_mode(_GRAPH_MODE, pairs), dict(reversed(pairs))
    # SGLang states the interval for any model, but uses it only with this cache.
    if first.get(_MAMBA_CACHE) is True and (interval := as_count(first.get(_MAMBA_INTERVAL))):
        found["decode_cache_block"] = interval
    return found


def _from_document(document: object) -> Settings:
    match document:
        case {"cuda_graph_config": {"decode": {"backend": "disabled"}}}:
            return {"cuda_graphs": False}
    return {}


DIALECT = Dialect(
    "sglang",
    title="SGLang",
    precedence=2,
    owned_by="sglang",
    info_routes=("/server_info|/get_server_info",),  # Older releases have only the second.
    full_length=lambda tokens: {"min_tokens": tokens},
    running_counts={"stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    cold_switches=("cache_salt",),
    prefill_fields={"continue_final_message": True},
    adapter_fields=lambda entry: {"lora_path": str(entry.get("id"))} if entry.get("parent") else {},
    unload=[RouteCall("/flush_cache")],
    omits_zero_cached_tokens=True,
    compiles_kernels=True,
    program=r"sglang\.launch_server|sglang serve\b",
    switches={
        "async-scheduling": Switch(off="--disable-overlap-schedule"),
        "prefix-caching": Switch(off="--disable-radix-cache"),
        "drafts": Switch(own=r"--speculative-[\w-]+", example="--speculative-algorithm NEXTN"),
        "cuda-graphs": Switch(off="--disable-decode-cuda-graph --disable-prefill-cuda-graph"),
    },
    variants={
        "drafts": ["--speculative-algorithm NGRAM", "--speculative-algorithm NEXTN"],
        "page size": ["--page-size 4", "--page-size 64"],
        "prefill chunk": [
            "--chunked-prefill-size 64",
            "--chunked-prefill-size 128 --enable-mixed-chunk",
        ],
        "small cache": ["--context-length 1024 --max-total-tokens 2048"],
        "batch size": ["--max-running-requests 3"],
        "attention": ["--attention-backend triton"],
        "scheduling": ["--schedule-policy lpm"],
        "streaming": ["--stream-interval 4"],
        "grammars": ["--grammar-backend llguidance"],
        "tool calls": ["--tool-call-parser qwen"],
        "retraction": ["SGLANG_TEST_RETRACT=1"],
        "assertions": ["SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_BUSY=1"],
    },
    side_effects=[  # The source is SGLang's `srt/arg_groups/overrides.py`.
        SideEffect(
            "--disable-overlap-schedule",
            "a hybrid model's cache strategy",
            r"--mamba-(?:radix-cache|scheduler)-strategy[ =](?!auto)|--disable-radix-cache",
        )
    ],
    size_flags={
        "prefill_chunk": "--chunked-prefill-size",
        "max_sequences": "--max-running-requests",
        "max_context": "--context-length",
        "block_size": "--page-size",
        "speculative_tokens": "--speculative-num-steps",
        "tensor_parallel": "--tp-size --tp",
        "pipeline_parallel": "--pp-size",
    },
    settings=SettingRules(
        keys=(
            SettingKeys("async_scheduling", "disable_overlap_schedule", as_inverse),
            SettingKeys("prefix_caching", "disable_radix_cache", as_inverse),
            SettingKeys("speculative_tokens", "speculative_num_steps"),
            SettingKeys("speculative_tokens", "speculative_algorithm", zero_if_none),
            SettingKeys("cuda_graphs", "disable_cuda_graph disable_decode_cuda_graph", as_inverse),
            SettingKeys("block_size", "page_size"),
            SettingKeys("prefill_chunk", "chunked_prefill_size"),
            SettingKeys("max_context", "context_len"),
            SettingKeys("max_sequences", "max_running_requests"),
            SettingKeys("cache_tokens", "max_total_num_tokens"),
            SettingKeys("model", "model_path", as_name),
            SettingKeys("tensor_parallel", "tp_size"),
            SettingKeys("pipeline_parallel", "pp_size"),
            SettingKeys("replicas", "dp_size"),
        ),
        phrases=(
            SettingPhrase(
                "async_scheduling", r"Overlap scheduler (?:is|will be) disabled", lambda _: False
            ),
        ),
        listings=[r"server_args=|max_total_num_tokens="],
        derive=_derive,
        derive_from=[_GRAPH_MODE, _MAMBA_CACHE, _MAMBA_INTERVAL],
        from_document=_from_document,
    ),
    metrics=MetricRules(
        {
            "running": "num_running_reqs",
            "waiting": "num_queue_reqs",
            "kv_usage": "token_usage",
            "steps": "realtime_tokens_total",
            "cache_hits": "cached_tokens_total",
            "preemptions": "num_retracted_requests_total",
            "accept_length": "spec_accept_length",
            "verified": "spec_verify_calls_total",
        },
        enabled_by="--enable-metrics",
        replica_label="dp_rank",
        omits_zero_hits_with="sglang:prompt_tokens_total",
    ),
    log=LogRules(
        fatal={"watchdog": [r"[Ww]atchdog timeout \((?!.*soft=True)"]},
        announcements=[
            r"(?:Scheduler|TpModelWorkerClient|Manager|Controller) hit an exception",
            r"crashed with exit code (?!-15\b|0)",
            r"Received sigquit|SIGQUIT received|scheduler is dead",
        ],
        harmless=[r"Ignore import error"],
        kills_itself=[r"(?i:sigquit)"],
        unit_names=["sglang"],
        starting=[r"server_args="],
        serving=[r"fired up"],
        alive=[r"throughput[^:]{0,12}: [1-9]"],
        stopping=[r"SIGTERM received"],
        quotes=[r"Receive: obj=|Finish: obj="],
        statistics=[r"throughput|[Aa]ccept|#running-req"],
        load={
            "prompt_tps": r"input throughput \(token/s\): #N",
            "generation_tps": r"gen throughput \(token/s\): #N",
            "running": r"#running-req: #N",
            "waiting": r"#queue-req: #N",
            "kv_usage": r"token usage: #N",
            "new_tokens": r"#new-token: #N",
            "cached_tokens": r"#cached-token: #N",
        },
        acceptance={"mean_length": r"accept len: *#N", "rate": r"accept rate: #N"},
    ),
)

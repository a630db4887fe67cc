"""vLLM and its forks."""

import json
import re
from functools import partial

from repro.servers.dialect import (
    Dialect,
    LogRules,
    MetricRules,
    RouteCall,
    SettingKeys,
    SettingPhrase,
    SettingRules,
    SideEffect,
    Switch,
    as_flag,
    as_inverse,
    as_name,
    first_group,
    graph_mode,
    zero_if_none,
)

_DRAFT_MODEL = re.compile(
    r"(SpeculativeConfig\([^)]{0,200}?)model='[^']*'|(_config['\"]: \{[^}]{0,400}?)'model': '[^']*'"
)

DIALECT = Dialect(
    "vllm",
    title="vLLM",
    precedence=1,
    owned_by="vllm",
    info_routes=("/version", "/server_info?config_format=json"),
    full_length=lambda tokens: {"min_tokens": tokens},
    running_counts={"stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    cold_switches=("cache_salt",),
    prefill_fields={"continue_final_message": True, "add_generation_prompt": False},
    unload=[RouteCall("/reset_prefix_cache")],
    omits_zero_cached_tokens=True,
    compiles_kernels=True,
    program=r"vllm serve\b|vllm\.entrypoints|vllm-openai",
    switches={
        "async-scheduling": Switch("--async-scheduling", "--no-async-scheduling"),
        "prefix-caching": Switch("--enable-prefix-caching", "--no-enable-prefix-caching"),
        "drafts": Switch(
            own=r"--spec(?:ulative)?[-_][\w.-]+|-sc",
            example="""--speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'""",
        ),
        "cuda-graphs": Switch(
            off="--enforce-eager",
            narrow="--compilation-config.cudagraph_mode=NONE",
            clashes=r"(?<!\S)(?:--compilation[-_]config|-cc\b|-O\.|--config\b)",
        ),
    },
    side_effects=[  # The source is vLLM's `config/vllm.py`.
        SideEffect(
            "--enforce-eager", "torch.compile", r"-O0|(?:-cc|compilation-config)\.mode=(?:0|NONE)"
        )
    ],
    variants={
        "drafts": [
            f"--speculative-config '{json.dumps(config)}'"
            for config in (
                {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3},
                {"method": "mtp", "num_speculative_tokens": 1},
                {"method": "mtp", "num_speculative_tokens": 3},
            )
        ],
        "block size": ["--block-size 32", "--block-size 128"],
        "prefill chunk": [
            "--max-num-batched-tokens 96 --max-num-seqs 8",
            "--long-prefill-token-threshold 48",
        ],
        "small cache": ["--max-model-len 1024 --num-gpu-blocks-override 160"],
        "attention": ["--attention-backend TRITON_ATTN", "--attention-backend FLEX_ATTENTION"],
        "one cache layout": ["--disable-hybrid-kv-cache-manager"],
        "scheduling": ["--scheduling-policy priority"],
        "streaming": ["--stream-interval 4"],
        "grammars": ["--structured-outputs-config.backend=guidance"],
        "tool calls": ["--enable-auto-tool-choice --tool-call-parser hermes"],
        "assertions": ["VLLM_RAISE_ON_LOGIT_NANS=1"],
    },
    size_flags={
        "prefill_chunk": "--max-num-batched-tokens",
        "max_sequences": "--max-num-seqs",
        "max_context": "--max-model-len",
        "block_size": "--block-size",
        "tensor_parallel": "--tensor-parallel-size -tp",
        "pipeline_parallel": "--pipeline-parallel-size -pp",
    },
    settings=SettingRules(
        keys=(
            SettingKeys("async_scheduling", "async_scheduling", as_flag),
            SettingKeys("prefix_caching", "enable_prefix_caching", as_flag),
            SettingKeys("speculative_tokens", "num_spec_tokens num_speculative_tokens"),
            SettingKeys("speculative_tokens", "speculative_config", zero_if_none),
            SettingKeys("cuda_graphs", "enforce_eager", as_inverse),
            SettingKeys("block_size", "block_size"),
            SettingKeys("prefill_chunk", "max_num_batched_tokens"),
            SettingKeys("max_context", "max_model_len max_seq_len"),
            SettingKeys("max_sequences", "max_num_seqs"),
            SettingKeys("cache_tokens", "kv_cache_size_tokens"),
            SettingKeys("tensor_parallel", "tensor_parallel_size"),
            SettingKeys("pipeline_parallel", "pipeline_parallel_size"),
            SettingKeys("replicas", "data_parallel_size"),
            SettingKeys("kv_cache_dtype", "cache_dtype", as_name),
        ),
        phrases=(
            SettingPhrase("version", r"LLM engine \(v([^)]+)\)", first_group),
            SettingPhrase("max_context", r"Using max model len (\d{1,12})"),
            SettingPhrase(
                "cache_tokens",
                r"KV cache size: (\d[\d,]{0,15}) tokens",
                lambda match: int(match[1].replace(",", "")),
            ),
            SettingPhrase(
                "prefill_chunk",
                r"Chunked prefill is enabled with max_num_batched_tokens=(\d{1,12})",
            ),
            SettingPhrase("block_size", r"Setting (?:attention|kv cache) block size to (\d{1,12})"),
            SettingPhrase(
                "async_scheduling",
                r"Asynchronous scheduling is (enabled|disabled)",
                lambda match: match[1] == "enabled",
            ),
            SettingPhrase(
                "async_scheduling",
                r"Async scheduling\b.{0,120}(?:will be|is) disabled",
                lambda _: False,
            ),
        ),
        listings=[r"with config: |non-default args|args: Namespace"],
        echoes=[r"non-default args"],
        echo_remedy="With --env VLLM_SERVER_DEV_MODE=1, vLLM states what it runs with.",
        clean_listing=partial(_DRAFT_MODEL.sub, lambda match: match[1] or match[2]),
        derive=partial(graph_mode, "cudagraph_mode"),
        derive_from=["cudagraph_mode"],
    ),
    metrics=MetricRules(
        {
            "running": "num_requests_running",
            "waiting": "num_requests_waiting",
            "kv_usage": "kv_cache_usage_perc gpu_cache_usage_perc",
            "generated_tokens": "generation_tokens_total",
            "cache_queries": "prefix_cache_queries_total gpu_prefix_cache_queries_total",
            "cache_hits": "prefix_cache_hits_total gpu_prefix_cache_hits_total",
            "preemptions": "num_preemptions_total",
            "drafts": "spec_decode_num_drafts_total",
            "drafted": "spec_decode_num_draft_tokens_total",
            "accepted": "spec_decode_num_accepted_tokens_total",
        },
        settings_metric="cache_config_info",
        cache_blocks_label="num_gpu_blocks",
        replica_label="engine",
    ),
    log=LogRules(
        fatal={
            "out_of_memory": [r"No available memory for the cache blocks"],
            "watchdog": [r"RPC call to \S+ timed out|Engine iteration timed out"],
        },
        announcements=[
            r"EngineCore(?:_\w+)? (?:encountered a fatal error|failed to start|hit an exception)",
            r"WorkerProc (?:hit an exception|failed to start|initialization failed)",
            r"Engine core initialization failed|[Ee]ngine core exited unexpectedly",
            r"EngineDeadError\b|Engine (?:background task failed|process failed to start)",
        ],
        understated=[r"engine core exited unexpectedly"],
        consequences=[r"EngineGenerateError|root cause"],
        starting=[r"Initializing .{0,20}engine \(|non-default args"],
        alive=[r"throughput[^:]{0,12}: [1-9]"],
        stopping=[r"Shutdown (?:initiated|complete)|shutdown triggered"],
        compiling=[
            r"JIT compilation during inference|Dynamo bytecode transform time",
            r"for vLLM's torch\.compile",
        ],
        quotes=[r"Received request(?! \S+ failed)|Generated (?:response|text)\b"],
        statistics=[r"throughput|[Aa]ccept|hit rate"],
        load={
            "prompt_tps": r"Avg prompt throughput: #N",
            "generation_tps": r"Avg generation throughput: #N",
            "running": r"Running: #N",
            "waiting": r"(?:Waiting|Pending): #N",
            "kv_usage": r"KV cache usage: #N%",
            "prefix_hit_rate": r"Prefix cache hit rate: (?:GPU: )?#N%",
        },
        acceptance={
            "mean_length": r"Mean acceptance length: *#N",
            "accepted": r"Accepted: #N tokens|Number of accepted tokens: #N",
            "drafted": r"Drafted: #N tokens|Number of draft tokens: #N",
            "rate": r"Draft acceptance rate: #N%?",
        },
        acceptance_by_position=[r"Per-position acceptance rate: ((?:\d\.\d+(?:, )?)+)"],
    ),
)

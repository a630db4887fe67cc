import io
import json

import pytest

from repro.core.events import Event, FatalLine
from repro.monitors import metrics, settings
from repro.monitors.logs.engine_log import LogReader
from repro.monitors.logs.lines import LineSplitter
from repro.monitors.logs.scan import scan
from repro.monitors.settings import from_document

VLLM = "(EngineCore_DP0 pid=51) ERROR 03-03 04:05:06 [core.py:900] "
FRAMES = [
    "Traceback (most recent call last):",
    '  File "/srv/vllm/v1/core/sched.py", line 7, in update',
    '    raise RuntimeError("CUDA error: out of memory")',
]


def vllm(*lines):
    return [VLLM + line for line in lines]


DIED = "EngineCore encountered a fatal error."
DEAD = "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue."
HINT = "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."
INCIDENTS = [
    ("illegal_memory", vllm(DIED, *FRAMES, "RuntimeError: CUDA error: an illegal memory access was encountered", HINT, DEAD)),
    ("cuda_error", vllm(DIED, "torch.AcceleratorError: CUDA error: unspecified launch failure", HINT)),
    ("illegal_memory", vllm("RuntimeError: Triton Error [CUDA]: an illegal memory access was encountered")),
    ("exception", vllm(DIED, *FRAMES, "KeyError: 'req-7'", DEAD, "Worker proc W-0 died, exit code: -9")),
    ("assertion", vllm(DIED, *FRAMES, "AssertionError", DEAD)),
    ("watchdog", vllm(DIED, *FRAMES, "TimeoutError: RPC call to execute_model timed out.")),
    ("out_of_memory", ["[2026-03-03 04:05:06 TP1] Scheduler hit an exception: " + FRAMES[0], *FRAMES[1:], "torch.OutOfMemoryError: CUDA out of memory.", "[2026-03-03 04:05:07] SIGQUIT received."]),
    ("watchdog", ["[2026-03-03 04:05:06] Scheduler watchdog timeout (self.watchdog_timeout=300, self.soft=False)"]),
    ("nccl", ["[rank0]:[E303 04:05:06.1 ProcessGroupNCCL.cpp:6] Watchdog caught collective operation timeout: WorkNCCL(", "terminate called after throwing an instance of 'c10::DistBackendError'"]),
    ("device_assert", ["Indexing.cu:14: select: block: [3,0,0], thread: [9,0,0] Assertion `i < n` failed."]),
    ("illegal_memory", ["/src/ggml-cuda/ggml-cuda.cu:97: CUDA error", "1.02.003.004 E CUDA error: an illegal memory access was encountered", "Aborted (core dumped)"]),
    ("assertion", ["/src/ggml/ggml.c:55: GGML_ASSERT(a->ne[0] > 0) failed"]),
    ("assertion", ["/src/common/common.cpp:14: failed to remove sequence 3 with p0=7, p1=-1"]),
    ("assertion", ["0.02.148.166 /src/common/common.cpp:14: failed to remove sequence 3", "W slot update_slots: id  3"]),
    ("assertion", ["0.02.148.166 W /src/common/common.cpp:14: failed to remove sequence 3", "slot update_slots: id  3"]),
    ("exception", ["terminate called after throwing an instance of 'std::runtime_error'", "  what():  bad grammar", "Aborted (core dumped)"]),
    ("signal", ['time=2026-03-03T04:05:06Z level=ERROR source=s.go:1 msg="llama-server terminated" error="signal: killed"']),
    ("signal", ["run.sh: line 3:   412 Segmentation fault      (core dumped) ./llama-server"]),
    ("exception", [FRAMES[0], '  File "/usr/bin/vllm", line 8, in <module>', "    main()", "ValueError: no such model"]),
    ("watchdog", vllm(DIED, *FRAMES, "TimeoutError", *FRAMES, "TimeoutError: RPC call to sample timed out.")),
    ("assertion", ["ggml.c:5: GGML_ASSERT(n) failed", *["runtime.gopark(0x0)"] * 200, 'level=ERROR error="llama runner process has terminated: exit status 2"']),
    ("nccl", ["node:1:2 [0] NCCL WARN Cuda failure 1 'invalid argument'", "RuntimeError: NCCL error: unhandled cuda error"]),
    ("exception", ["Received sigquit from a child process.", "./run.sh: line 2: 1035 Killed   python"]),
    ("out_of_memory", ["llama_model_load: error loading model: unable to allocate CUDA0 buffer", "main: exiting due to model loading error"]),
    ("exception", ["WARNING 03-03 04:05:06 [client.py:8] [shutdown] MPClient: engine core exited unexpectedly; starting cleanup"]),
    ("signal", ['time=1 level=WARN source=s.go:1 msg="llama runner process no longer running" sys=9 string="signal: killed"'] * 3),
    ("signal", ["SIGABRT: abort", "PC=0x7f m=3 sigcode=18446744073709551610"]),
    ("exception", ["panic: no kv cache slot", "goroutine 7 [running]:", 'level=ERROR error="llama runner process has terminated: exit status 2"']),
    (None, ["INFO 03-03 04:05:06 [core.py:1] Shutdown complete", "ERROR 03-03 04:05:06 [client.py:7] Engine core proc EngineCore died unexpectedly", "Killed"]),
    (None, ["2026-03-03 04:05:06,123 - WARNING - tuner.py:4 - Skipping tactic 3: CUDA error: invalid argument"]),
    (None, ["OutOfMemoryError: out of resource: triton_mm Required: 131072 Hardware limit:101376"]),
    (None, ["getty@tty1.service: Main process exited, code=killed, status=9/KILL"]),
    (None, [*FRAMES, "OSError: Could not load libtorchcodec"]),
    (None, vllm("Error in preprocessing prompt inputs", *FRAMES, "ValueError: the prompt is too long")),
    (None, vllm("Failed to import Triton kernels. Error: No module named 'triton_kernels'")),
    (None, ["INFO 03-03 04:05:06 [logger.py:4] Received request 1: prompt: 'why CUDA error: out of memory?'"]),
    (None, ["[2026-03-03 04:05:06] Scheduler watchdog timeout (self.watchdog_timeout=30, self.soft=True)"]),
    (None, ["[2026-03-03 04:05:06 TP0] Decode out of memory happened. #retracted_reqs: 1"]),
    (None, ["decode: failed to find free space in the KV cache, retrying with smaller batch size"]),
    (None, ["allocating 9 MiB on device 0: cudaMalloc failed: out of memory", "main: server is listening on http://127.0.0.1:8080"]),
    (None, ["Process SpawnProcess-1:", *FRAMES, "KeyboardInterrupt"]),
]  # fmt: skip
WRAPPERS = [
    "{}".format,
    "engine-1  | {}".format,
    "2026-03-03 04:05:06.123 {}".format,
    "2026-03-03T04:05:06.123456789Z stderr F {}".format,
    "Mar 03 04:05:06 node-4 serve[812]: {}".format,
    "\x1b[36m(ServeReplica pid=9, ip=10.0.0.2)\x1b[0m {}".format,
    lambda line: json.dumps({"log": line + "\n", "stream": "stderr"}),
]


def causes(lines):
    return [f.cause for f in scan(io.BufferedReader(io.BytesIO("\n".join(lines).encode())))]


def read(text):
    """What the live monitor makes of a log, by the sort of thing found."""
    found = {"settings": {}, "log": {}, "acceptance": {}, "fatal": {}}

    def sink(item):
        if isinstance(item, Event):
            found[item.kind] |= item.line().data
        else:
            found[item.source] |= item.values

    reader = LogReader(sink)
    for line in text.splitlines():
        reader.live([line])
    return found


@pytest.mark.parametrize(("cause", "lines"), INCIDENTS)
def test_an_incident_is_one_finding_under_each_wrapper(cause, lines):
    for wrap in WRAPPERS:
        assert causes(map(wrap, lines)) == ([cause] if cause else []), wrap(lines[0])


def test_a_restart_parts_two_incidents():
    restart = "INFO 03-03 04:09:06 [core.py:1] Initializing a V1 LLM engine (v1) with config: a=1"
    assert causes([*INCIDENTS[0][1], restart, *INCIDENTS[0][1]]) == ["illegal_memory"] * 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "non-default args: {'speculative_config': {'model': 'small', 'num_speculative_tokens': 4}, 'model': 'big', 'async_scheduling': True}\n"
            "WARNING 03-03 04:05:06 [vllm.py:1] Async scheduling will be disabled because of the draft method.\n"
            "INFO 03-03 04:05:06 [config.py:1] Setting attention block size to 784 tokens to fit",
            {"model": "big", "speculative_tokens": 4, "async_scheduling": False, "block_size": 784},
        ),
        (
            "[2026-03-03 04:05:06] server_args={'context_length': None, 'disable_overlap_schedule': True, 'disable_radix_cache': False, 'speculative_algorithm': 'EAGLE', 'speculative_num_steps': 3, 'tp_size': 2}\n"
            "[2026-03-03 04:05:09] max_total_num_tokens=9, chunked_prefill_size=4096, context_len=40960",
            {"async_scheduling": False, "prefix_caching": True, "speculative_tokens": 3, "tensor_parallel": 2, "prefill_chunk": 4096, "max_context": 40960, "cache_tokens": 9},
        ),
        ("srv load_model: prompt cache is enabled, size limit: 256 MiB", {"prompt_cache_mib": 256}),
        ("srv load_model: prompt cache is disabled - use `--cache-ram N`", {"prompt_cache_mib": 0}),
        ("llama_context: n_ctx = 8192\nsrv load_model: initializing, n_slots = 4, n_ctx_slot = 2048", {"max_sequences": 4, "max_context": 2048}),
        ('time=1 level=INFO source=a.go:1 msg="starting llama-server" cmd="/bin/llama-server -c 8192 -np 2"', {"max_context": 4096}),
        ("Received request 1: prompt: 'it says Using max model len 512'", {}),
        ("ValueError: the prompt is longer than max_model_len=10", {}),
    ],
)  # fmt: skip
def test_settings_are_what_the_server_states_last(text, expected):
    assert read(text)["settings"] == expected


def test_an_info_route_gives_the_main_models_settings():
    document = {
        "vllm_config": {
            "speculative_config": {"num_speculative_tokens": 2, "draft_model_config": {"dtype": "x"}},
            "model_config": {"max_model_len": 4096, "hf_config": {"version": "other"}},
            "scheduler_config": {"async_scheduling": False},
        }
    }  # fmt: skip
    expected = {"speculative_tokens": 2, "max_context": 4096, "async_scheduling": False}
    assert settings.from_document(document) == expected


def test_load_and_acceptance():
    found = read(
        "Engine 000: Avg generation throughput: 80.5 tokens/s, Running: 2 reqs, Deferred: 1 reqs, "
        "Waiting: 3 reqs, GPU KV cache usage: 12.5%\n"
        "slot print_timing: draft acceptance = 0.75000 (   30 accepted /    40 generated)"
    )
    assert found["log"] == {"generation_tps": 80.5, "running": 2, "waiting": 3, "kv_usage": 0.125}
    assert found["acceptance"] == {"accepted": 30, "drafted": 40, "rate": 0.75}


def test_metrics_of_several_ranks_and_a_bad_line():
    page = (
        'sglang:num_running_reqs{dp="0"} 2\nsglang:num_running_reqs{dp="1"} 3\n'
        'sglang:token_usage{dp="0"} 0.2\nsglang:token_usage{dp="1"} 0.4\n'
        "sglang:num_queue_reqs{ oops\nsglang:spec_accept_length NaN\n"
    )
    assert metrics.parse(page)[0] == pytest.approx({"running": 5, "kv_usage": 0.3})


def test_logs_of_real_servers(entries):
    sorts = {"config": "settings", "stats": "log", "acceptance": "acceptance", "fatal": "fatal"}
    for case in entries("engine_logs.jsonl"):
        found, expected = read(case["text"]), dict(case["values"])
        expected |= {f"position_{n}": p for n, p in enumerate(expected.pop("per_position", []), 1)}
        if case["expect"] == "harmless":
            assert not any(found.values()), case["source"]
        else:
            got = found[sorts[case["expect"]]]
            assert {key: got.get(key) for key in expected} == expected, case["source"]
        fatal = [expected["cause"]] if case["expect"] == "fatal" else []
        assert causes(case["text"].splitlines()) == fatal, case["source"]


def test_a_real_vllm_boot_and_its_metrics(fixtures):
    found = read((fixtures / "vllm/startup.log").read_text())
    assert not found["fatal"]
    assert found["settings"].items() >= {"async_scheduling": True, "version": "0.35.0"}.items()
    values, stated = metrics.parse((fixtures / "vllm/metrics.txt").read_text())
    assert (values["cache_hits"], values["generated_tokens"], stated["block_size"]) == (
        8512,
        4584,
        64,
    )


def test_vllms_graph_mode_is_a_number_in_its_json():
    def stated(mode):
        return from_document(
            {"enforce_eager": False, "compilation_config": {"cudagraph_mode": mode}}
        )

    assert [stated(mode)["cuda_graphs"] for mode in (0, 1, [2, 1])] == [False, True, True]


@pytest.mark.parametrize("decoy", ["INFO 03-03 04:05:06 [llm.py:1] Aborted request 7", pytest.param("Killed", marks=pytest.mark.long)])  # fmt: skip
def test_alarming_words_in_a_flood_do_not_crowd_out_the_cause(decoy):
    items, block = [], [*["x" * 100] * 99, decoy]
    reader = LogReader(items.append)
    reader.live([*block * 2000, "CUDA error: an illegal memory access was encountered", *block])
    assert "illegal_memory" in [item.cause for item in items if isinstance(item, FatalLine)]


def test_the_zeros_of_a_truncated_file_hide_no_line():
    splitter, data = LineSplitter(), bytes(200_000) + b"CUDA error: x\n"
    pieces = [data[at : at + 65536] for at in range(0, len(data), 65536)]
    assert [line for piece in pieces for line in splitter.feed(piece)] == ["CUDA error: x"]


def test_a_long_dump_does_not_push_the_fatal_line_out_of_the_excerpt():
    reader = LogReader(lambda _: None)
    dump = [f"goroutine {number} [select]:" for number in range(500)]
    reader.live(["error parsing grammar", "SIGSEGV: segmentation violation", *dump])
    assert reader.excerpt[:2] == ["error parsing grammar", "SIGSEGV: segmentation violation"]

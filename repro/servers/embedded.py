"""The flags of `repro serve`.

The harness must stay blind to its own engine, so that is never recognised from its replies.
"""

from repro.servers.dialect import Dialect, Switch
from repro.servers.vllm import DIALECT as VLLM

DIALECT = Dialect(
    "embedded",
    program=r"repro serve\b",
    switches={
        **VLLM.switches,
        "drafts": Switch(off="--speculative-tokens=0", own="--speculative-tokens"),
        "cuda-graphs": Switch(off="--enforce-eager"),
    },
    variants={
        "drafts": ["--speculative-tokens=1", "--speculative-tokens=5"],
        "prefill chunk": ["--prefill-chunk=64"],
        "small cache": ["--max-model-len=4096 --num-gpu-blocks-override=400"],
        "batch size": ["--max-num-seqs=3"],
    },
    size_flags={"prefill_chunk": "--prefill-chunk", "speculative_tokens": "--speculative-tokens"},
)

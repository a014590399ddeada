"""The models that the tests run, how each is split, and what stock vLLM makes of them."""

import functools
import json
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from comparison.machine import network
from vllm_servers import GPT2, SMOLLM2, START_SECONDS, Job, download, engine_options, start

# The last is long enough for its tensors to travel in several pieces.
PROMPTS = ["The capital of France is", "def fibonacci(n):", "Once upon a time, in a land far away, " * 30]
TOKENS = 16
# Lasts for one run of the tests.
SCRATCH = tempfile.TemporaryDirectory()


@functools.cache
def tiny_mixtral() -> str:
    """Random weights, large enough that a wrong expert's output changes the tokens."""
    import torch
    from transformers import AutoTokenizer, MixtralConfig, MixtralForCausalLM

    folder = f"{SCRATCH.name}/mixtral"
    tokenizer = AutoTokenizer.from_pretrained(download(GPT2))
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = MixtralConfig(
        vocab_size=len(tokenizer), num_hidden_layers=2, num_local_experts=4, initializer_range=0.2, **sizes
    )
    MixtralForCausalLM(config).save_pretrained(folder)
    return folder


@dataclass(frozen=True)
class Case:
    model: Callable[[], str]
    dtype: str
    split: str
    # In the titles of its workers' processes, before the rank.
    title: str
    # How often each token makes which call, at least.
    calls: tuple[tuple[str, int], ...]


# vLLM's own shared memory cuts off a bfloat16 sum where we round it, so these sums are of float32.
TENSOR = Case(lambda: download(GPT2), "float32", "tensor", "TP", (("all_reduce(float32", 25),))
PIPELINE = Case(
    lambda: download(SMOLLM2),
    "bfloat16",
    "pipeline",
    "PP",
    (("send(uint8", 1), ("send(bfloat16", 2)),  # the metadata, and then the hidden states and the residual
)
EXPERTS = Case(tiny_mixtral, "float32", "data", "DP", (("all_gather", 6), ("reduce_scatter", 2)))
# Stock vLLM cannot exchange tokens between CPU workers. This is the same model for it to run, and is quick to
# compile.
SMALL = Case(tiny_mixtral, "float32", "tensor", "TP", (("all_reduce(float32", 5),))


@contextmanager
def generate(
    case: Case, environment: Mapping[str, str], compiled: bool = False
) -> Iterator[tuple[Job, list[list[int]]]]:
    options = engine_options(case.split, case.dtype, compiled) | {"model": case.model()}
    result = Path(SCRATCH.name, "tokens.json")
    result.unlink(missing_ok=True)
    program = str(Path(__file__).with_name("offline_job.py"))
    command = [sys.executable, program, json.dumps(options), json.dumps(PROMPTS), str(TOKENS), str(result)]
    with network(1, gigabits=None) as hosts, start([command], [environment], hosts) as job:
        if status := job.programs[0].wait(START_SECONDS):
            raise RuntimeError(f"offline_job.py ended with {status}")
        yield job, json.loads(result.read_text())


@functools.cache
def stock_tokens(case: Case) -> list[list[int]]:
    with generate(case, {"COLLECTIVES_TRACE": "{folder}/traces"}) as (job, tokens):
        if (job.folder / "traces").exists():
            raise AssertionError("vLLM used the library without being told to")
        return tokens


def traced_calls(job: Job) -> list[str]:
    """Those that rank 0 has made, in the model's world and the watchdog's."""
    traces = (json.loads(path.read_text()) for path in job.folder.glob("traces/*-rank-0.json"))
    events = (event for trace in traces for event in trace["traceEvents"])
    return [event["args"]["call"] for event in events if "call" in event["args"]]

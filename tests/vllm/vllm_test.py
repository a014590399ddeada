"""Runs the real vLLM with the plugin. scripts/test-vllm sets up what that takes."""

import os
import signal
import time
import unittest
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import openai
from vllm_cases import (
    EXPERTS,
    PIPELINE,
    PROMPTS,
    SCRATCH,
    SMALL,
    TENSOR,
    TOKENS,
    Case,
    generate,
    stock_tokens,
    traced_calls,
)

from comparison.machine import network
from vllm_servers import Job, Server, engine_options, serve

PLUGIN = {"COLLECTIVES_VLLM": "1", "COLLECTIVES_TRACE": "{folder}/traces"}
# vLLM's server looks every 5 s whether its engine is dead.
EXIT_SECONDS = 30


class Checks(unittest.TestCase):
    maxDiff = None

    def check_calls(self, job: Job, case: Case) -> None:
        calls = traced_calls(job)
        for call, each_token in case.calls:
            count = sum(call in one for one in calls)
            self.assertGreaterEqual(count, each_token * TOKENS * len(PROMPTS), f"{call} in {set(calls)}")

    def check_clean_exit(self, job: Job) -> None:
        self.assertEqual(job.left_after(EXIT_SECONDS), {})
        self.assertNotIn("This worker ends", job.log())


class Offline(Checks):
    def check(self, case: Case) -> None:
        expected = stock_tokens(case)
        with generate(case, PLUGIN) as (job, tokens):
            self.assertEqual(tokens, expected)
            self.check_clean_exit(job)
            self.check_calls(job, case)

    def test_tensor_parallel(self) -> None:
        self.check(TENSOR)

    def test_pipeline(self) -> None:
        self.check(PIPELINE)

    def test_compiled(self) -> None:
        cache = {"VLLM_CACHE_ROOT": f"{SCRATCH.name}/cache"}
        graphs = Path(SCRATCH.name, "cache/torch_compile_cache/torch_aot_compile")
        with generate(SMALL, cache, compiled=True) as (_, expected):
            (stocks,) = graphs.glob("*/rank_0_0/model")
        with generate(SMALL, cache | PLUGIN, compiled=True) as (job, tokens):
            self.assertEqual(tokens, expected)
            self.check_calls(job, SMALL)
            # Neither may find the other's graph in the cache.
            self.assertEqual(len(set(graphs.glob("*/rank_0_0/model")) - {stocks}), 1)


class Refused(Checks):
    def check(self, environment: dict[str, str], message: str, **options: object) -> None:
        options |= engine_options("data", "float32", compiled=False)
        with (
            network(1, gigabits=None) as hosts,
            serve(EXPERTS.model(), options, [environment], hosts) as server,
        ):
            with self.assertRaisesRegex(RuntimeError, "did not start"):
                server.wait_until_ready()
            self.assertIn(message, server.job.log())

    def test_a_bad_value(self) -> None:
        self.check({"COLLECTIVES_VLLM": "yes"}, 'COLLECTIVES_VLLM is "yes", but must be')

    def test_a_variable_that_skips_the_platform(self) -> None:
        self.check(PLUGIN | {"VLLM_TARGET_DEVICE": "cpu"}, "Unset VLLM_TARGET_DEVICE")

    def test_whole_experts_on_each_rank(self) -> None:
        self.check(PLUGIN, "enable_expert_parallel does not work", enable_expert_parallel=True)


class Served(Checks):
    @contextmanager
    def serving(self, case: Case, hosts: int, **options: object) -> Iterator[Server]:
        """A server that has given stock vLLM's tokens."""
        expected = stock_tokens(SMALL if case is EXPERTS else case)
        options |= engine_options(case.split, case.dtype, compiled=False)
        with (
            network(hosts, gigabits=None) as made,
            serve(case.model(), options, [PLUGIN] * hosts, made) as server,
        ):
            server.wait_until_ready()

            def tokens_for(prompt: str) -> object:
                return server.complete(prompt, TOKENS).choices[0].token_ids

            self.assertEqual(list(map(tokens_for, PROMPTS)), expected)
            if case is EXPERTS:
                # Now both ranks have tokens, and not equally many.
                with ThreadPoolExecutor(len(PROMPTS)) as pool:
                    self.assertEqual(list(pool.map(tokens_for, PROMPTS)), expected)
            time.sleep(1)  # a call reaches the trace about 50 ms after it ends
            self.check_calls(server.job, case)
            yield server

    def check_kill(self, case: Case, hosts: int, rank: int) -> None:
        with self.serving(case, hosts) as server:
            title = f"VLLM::Worker_{case.title}{rank}"
            (victim,) = (pid for pid, one in server.job.processes().items() if one == title)
            stream = server.complete(PROMPTS[0], 1000, stream=True, timeout=60)
            next(stream)
            killed_at = time.monotonic()
            os.kill(victim, signal.SIGKILL)
            with self.assertRaises(openai.APIError) as caught:
                list(stream)
            seconds = time.monotonic() - killed_at
            self.assertRegex(caught.exception.message, rf"rank {rank} \([^)]*pid {victim} on ")
            self.assertIn(f"culprits=[{rank}]", caught.exception.message)
            self.assertLess(seconds, 2)
            self.assertEqual(server.job.left_after(EXIT_SECONDS), {})
            gone = time.monotonic() - killed_at
            print(f"failed after {seconds:.2f} s, all gone after {gone:.1f} s", end=" ... ", flush=True)

    def test_tensor_parallel(self) -> None:
        self.check_kill(TENSOR, hosts=1, rank=1)

    def test_pipeline(self) -> None:
        self.check_kill(PIPELINE, hosts=1, rank=0)

    def test_experts(self) -> None:
        self.check_kill(EXPERTS, hosts=1, rank=1)

    def test_tensor_parallel_across_hosts(self) -> None:
        self.check_kill(TENSOR, hosts=2, rank=0)

    def test_pipeline_across_hosts(self) -> None:
        self.check_kill(PIPELINE, hosts=2, rank=1)

    def test_experts_across_hosts(self) -> None:
        self.check_kill(EXPERTS, hosts=2, rank=1)

    def test_an_error_on_another_host(self) -> None:
        with self.serving(SMALL, hosts=2, worker_cls="failing_worker.Worker") as server:
            (server.job.folder / "fail").touch()
            with self.assertRaisesRegex(openai.APIError, "world rank 1 raised MemoryError: no room"):
                list(server.complete(PROMPTS[0], TOKENS, stream=True, timeout=60))
            self.assertEqual(server.job.left_after(EXIT_SECONDS), {})

    def test_stopping_the_head_stops_the_other_host(self) -> None:
        with self.serving(SMALL, hosts=2) as server:
            server.job.programs[0].terminate()
            self.check_clean_exit(server.job)


if __name__ == "__main__":
    unittest.main(warnings="ignore")

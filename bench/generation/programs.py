"""Runs our programs, and reads what they print."""

import json
import os
import secrets
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from comparison.machine import Host
from comparison.tools import ROOT, ComparisonError

Json = dict[str, Any]
PROMPT_TOKENS = 512
# One token in the tokenizers of the Llama family.
WORD = " hello"
PROGRAM_SECONDS = 600


def output_of(command: list[str], cores: list[int] | None = None, **variables: str) -> str:
    pinned = ["taskset", "--cpu-list", ",".join(map(str, cores))] if cores else []
    try:
        result = subprocess.run(
            [*pinned, *command],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PROGRAM_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired as error:
        raise ComparisonError(f"{command[0]} did not finish in {PROGRAM_SECONDS} s") from error
    if result.returncode != 0:
        raise ComparisonError(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def command_on(host: Host | None, command: list[str]) -> list[str]:
    return ["ip", "netns", "exec", str(host.namespace), *command] if host else command


def decode_speed(report: Json) -> float:
    return float(report["decode"]["tokens_per_second"])


def installed(function: str) -> Path:
    """Calls a function of scripts/lib/models.sh, which prints a folder."""
    command = ["bash", "-c", 'source "$0" && "$1"', str(ROOT / "scripts/lib/models.sh"), function]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode != 0:
        raise ComparisonError(f"{function} of scripts/lib/models.sh failed")
    return Path(result.stdout.strip())


@dataclass(frozen=True)
class Ours:
    build: Path
    model: Path
    scratch: Path
    decode_tokens: int = 128

    def command(self, *flags: str) -> list[str]:
        command = [str(self.build / "bin/collectives"), "generate", "--model", str(self.model)]
        return [*command, "--device", "cpu", "--ignore-eos", "--json", *flags]

    def run(self, cores: list[int], *flags: str) -> Json:
        report: Json = json.loads(output_of(self.command(*flags), cores))
        return report

    def prompt(self, cores: list[int]) -> Json:
        return self.run(
            cores, "--threads", str(len(cores)), "--max-tokens", "1", "--prompt", WORD * PROMPT_TOKENS
        )

    def decode_flags(self, threads: int = 1, sequences: int = 1) -> list[str]:
        # The first new token comes with the prompt.
        sizes = ["--threads", str(threads), "--max-tokens", str(self.decode_tokens + 1)]
        return [*sizes, "--prompt", *[WORD] * sequences]

    def decode(self, cores: list[int], *flags: str, threads: int = 1, sequences: int = 1) -> Json:
        return self.run(cores, *flags, *self.decode_flags(threads, sequences))

    def decode_on_hosts(self, hosts: list[Host], cores: list[int], *flags: str) -> Json:
        """With a rank of one thread on each."""
        command = self.command(*flags, *self.decode_flags())
        job = {
            "WORLD_SIZE": str(len(hosts)),
            "MASTER_ADDR": hosts[0].address,
            "MASTER_PORT": "29500",
            "COLLECTIVES_TOKEN": secrets.token_hex(),
        }

        def run_rank(rank: int) -> str:
            return output_of(command_on(hosts[rank], command), [cores[rank]], RANK=str(rank), **job)

        with ThreadPoolExecutor(len(hosts)) as pool:
            first, *_ = pool.map(run_rank, range(len(hosts)))
        report: Json = json.loads(first)
        return report

    def perplexity(self, cores: list[int], text: Path, chunks: int) -> float:
        arguments = [self.build / "bench/perplexity", self.model, text, PROMPT_TOKENS, chunks]
        return float(output_of(list(map(str, arguments)), cores))

    def plan_file(self, split: tuple[int, int]) -> str:
        path = self.scratch / "plan.json"
        path.write_text(json.dumps({"version": 1, "stages": [{"layers": layers} for layers in split]}))
        return str(path)

    def read_bandwidth(self, cores: list[int]) -> float:
        return float(output_of([str(self.build / "bench/read_bandwidth")], cores))

"""Runs the two contenders, and reads what they print."""

import json
import os
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from comparison.tools import ROOT, ComparisonError, say

Json = dict[str, Any]
PROMPT_TOKENS = 512
DECODE_TOKENS = 128
# One token in the tokenizers of the Llama family.
WORD = " hello"
PROGRAM_SECONDS = 600
IDLE_WAIT_SECONDS = 30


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


def busy_share(cores: list[int]) -> float:
    """Of the busiest of these cores, over a moment."""

    def ticks() -> list[tuple[int, int]]:
        rows = {name: rest for name, *rest in map(str.split, Path("/proc/stat").read_text().splitlines())}
        counts = [[int(count) for count in rows[f"cpu{core}"][:8]] for core in cores]
        return [(sum(row[3:5]), sum(row)) for row in counts]

    before = ticks()
    time.sleep(0.2)
    return max(1 - (b[0] - a[0]) / max(b[1] - a[1], 1) for a, b in zip(before, ticks(), strict=True))


def wait_for_idle(cores: list[int]) -> None:
    """llama.cpp's threads spin for each other. When they share their cores, a token takes them seconds."""
    deadline = time.monotonic() + IDLE_WAIT_SECONDS
    while busy_share(cores) > 0.5:
        if time.monotonic() > deadline:
            raise ComparisonError(f"other programs keep CPUs {cores} busy; stop them, or use --no-peer")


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

    def run(self, cores: list[int], *flags: str) -> Json:
        command = [str(self.build / "bin/collectives"), "generate", "--model", str(self.model)]
        report: Json = json.loads(
            output_of([*command, "--device", "cpu", "--ignore-eos", "--json", *flags], cores)
        )
        return report

    def prompt(self, cores: list[int]) -> Json:
        return self.run(
            cores, "--threads", str(len(cores)), "--max-tokens", "1", "--prompt", WORD * PROMPT_TOKENS
        )

    def decode(self, cores: list[int], *flags: str, threads: int = 1, sequences: int = 1) -> Json:
        # The first new token comes with the prompt.
        sizes = ["--threads", str(threads), "--max-tokens", str(DECODE_TOKENS + 1)]
        return self.run(cores, *sizes, *flags, "--prompt", *[WORD] * sequences)

    def plan_file(self, split: tuple[int, int]) -> str:
        path = self.scratch / "plan.json"
        path.write_text(json.dumps({"version": 1, "stages": [{"layers": layers} for layers in split]}))
        return str(path)

    def read_bandwidth(self, cores: list[int]) -> float:
        return float(output_of([str(self.build / "bench/read_bandwidth")], cores))


@dataclass(frozen=True)
class LlamaCpp:
    tree: Path
    files: dict[str, Path]

    @staticmethod
    def install(model: Path, python: Path) -> "LlamaCpp":
        tree = installed("llama_cpp")
        # A snapshot's folder is named after its revision; any other folder is told apart by its weights' age.
        newest = max(file.stat().st_mtime_ns for file in model.glob("*.safetensors"))
        files = {kind: tree / "models" / f"{model.name}-{newest}-{kind}.gguf" for kind in ("f16", "bf16")}
        for kind, file in files.items():
            if not file.exists():
                say(f"Converting the model to GGUF, as {kind}")
                partial = file.with_suffix(".partial")
                converter = [str(python), str(tree / "convert_hf_to_gguf.py"), str(model)]
                output_of([*converter, "--outtype", kind, "--outfile", str(partial)], HF_HUB_OFFLINE="1")
                partial.rename(file)
        return LlamaCpp(tree, files)

    def speeds(self, cores: list[int], kind: str) -> dict[str, float]:
        """Tokens per second, by phase."""
        program = [str(self.tree / "build/bin/llama-bench"), "--model", str(self.files[kind])]
        flags = f"-p {PROMPT_TOKENS} -n {DECODE_TOKENS} --threads {len(cores)} --repetitions 1 --output json"
        wait_for_idle(cores)
        tests = json.loads(output_of(program + flags.split(), cores))
        return {"prompt" if test["n_prompt"] else "decode": test["avg_ts"] for test in tests}

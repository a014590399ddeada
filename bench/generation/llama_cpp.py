"""Makes GGUF files with llama.cpp's tools, and times llama.cpp on them."""

import json
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from comparison.machine import Host
from comparison.tools import ComparisonError, say
from generation.programs import PROMPT_TOKENS, command_on, installed, output_of

IDLE_WAIT_SECONDS = 30
RPC_PORT = 50052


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
            raise ComparisonError(f"other programs keep CPUs {cores} busy; stop them")


@dataclass(frozen=True)
class LlamaCpp:
    tree: Path
    python: Path

    @staticmethod
    def install(python: Path) -> "LlamaCpp":
        return LlamaCpp(installed("llama_cpp"), python)

    def tool(self, name: str) -> str:
        return str(self.tree / "build/bin" / name)

    def files_of(self, model: Path, kinds: tuple[str, ...]) -> dict[str, Path]:
        # A snapshot's folder is named after its revision; any other folder is told apart by its weights' age.
        newest = max(file.stat().st_mtime_ns for file in model.glob("*.safetensors"))
        files = self._paths(f"{model.name}-{newest}", kinds)
        self._convert(model, files)
        return files

    def files_of_large_model(self, tokenizer: Path, kinds: tuple[str, ...]) -> dict[str, Path]:
        files = self._paths("random-1b", kinds)
        if not all(file.exists() for file in files.values()):
            say("Generating a model of Llama 3.2 1B's shape")
            with tempfile.TemporaryDirectory(dir=self.tree) as folder:
                script = Path(__file__).with_name("large_model.py")
                output_of([str(self.python), "-P", str(script), str(tokenizer), folder])
                self._convert(Path(folder), files)
        return files

    def _paths(self, name: str, kinds: tuple[str, ...]) -> dict[str, Path]:
        return {kind: self.tree / "models" / f"{name}-{kind}.gguf" for kind in kinds}

    def _convert(self, model: Path, files: dict[str, Path]) -> None:
        if not (missing := {kind: file for kind, file in files.items() if not file.exists()}):
            return
        say(f"Converting the model to GGUF, as {', '.join(missing)}")
        with tempfile.TemporaryDirectory(dir=self.tree) as folder:
            whole, partial = f"{folder}/whole.gguf", Path(folder, "partial.gguf")
            converter = [str(self.python), str(self.tree / "convert_hf_to_gguf.py"), str(model)]
            output_of([*converter, "--outtype", "bf16", "--outfile", whole], HF_HUB_OFFLINE="1")
            for kind, file in missing.items():
                output_of([self.tool("llama-quantize"), whole, str(partial), kind])
                partial.rename(file)

    def speeds(self, file: Path, cores: list[int], decode_tokens: int) -> dict[str, float]:
        """Tokens per second, by phase."""
        return self._bench(file, cores, None, f"-p {PROMPT_TOKENS} -n {decode_tokens}")

    def rpc_speed(self, file: Path, hosts: list[Host], cores: list[int], layers: int, tokens: int) -> float:
        """Of decoding, with `layers` on the second host."""
        with self._rpc_server(hosts[1], cores[1]):
            flags = f"-p 0 -n {tokens} --rpc {hosts[1].address}:{RPC_PORT} --n-gpu-layers {layers}"
            return self._bench(file, cores[:1], hosts[0], flags)["decode"]

    def perplexity(self, file: Path, cores: list[int], text: Path, chunks: int) -> float:
        flags = f"--ctx-size {PROMPT_TOKENS} --chunks {chunks} --threads {len(cores)}".split()
        command = [self.tool("llama-perplexity"), "--model", str(file), "--file", str(text), *flags]
        return float(re.findall(r"\[\d+\]([\d.]+)", output_of(command, cores))[chunks - 1])

    def _bench(self, file: Path, cores: list[int], host: Host | None, flags: str) -> dict[str, float]:
        flags += f" --threads {len(cores)} --repetitions 1 --output json"
        wait_for_idle(cores)
        command = command_on(host, [self.tool("llama-bench"), "--model", str(file), *flags.split()])
        tests = json.loads(output_of(command, cores))
        return {"prompt" if test["n_prompt"] else "decode": test["avg_ts"] for test in tests}

    @contextmanager
    def _rpc_server(self, host: Host, core: int) -> Iterator[None]:
        flags = f"--threads 1 --host {host.address} --port {RPC_PORT}".split()
        command = command_on(host, ["taskset", "--cpu-list", str(core), self.tool("ggml-rpc-server"), *flags])
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
            try:
                while not output_of(command_on(host, ["ss", "--no-header", "--listening", "--tcp"])):
                    if server.poll() is not None:
                        raise ComparisonError("llama.cpp's RPC server did not start")
                yield
            finally:
                server.kill()

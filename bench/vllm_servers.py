"""Runs `vllm serve` on hosts that are network namespaces, for the tests and the benchmark of the plugin."""

import ctypes
import functools
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openai

from comparison.machine import INTERFACE, Host

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PORT = 8000
START_SECONDS = 900
# vLLM takes hosts that share /dev/shm for one.
AS_A_HOST = 'hostname "$0" && mount -t tmpfs tmpfs /dev/shm && exec "$@"'


@functools.cache
def download(model: str) -> str:
    """The hosts reach nothing, so they are given a folder."""
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "merges.txt", "model*.safetensors"]
    return str(snapshot_download(model, allow_patterns=wanted, ignore_patterns=["*/*"]))


def engine_options(split: str, dtype: str, compiled: bool) -> dict[str, object]:
    """For 2 ranks. `split` is "tensor", "pipeline" or "data"."""
    options: dict[str, object] = {f"{split}_parallel_size": 2, "dtype": dtype, "enable_prefix_caching": False}
    # By default each worker takes most of the machine's memory.
    options |= {"max_model_len": 1024, "max_num_batched_tokens": 512, "kv_cache_memory_bytes": 512 << 20}
    if compiled:
        return options
    if split == "pipeline":
        # vLLM 0.32 makes a stage's input buffers in a warm-up that enforce_eager skips. So it is traced.
        return options | {"compilation_config": {"mode": 2, "backend": "eager"}}
    return options | {"enforce_eager": True}


def as_flag(name: str, value: object) -> str:
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={value if isinstance(value, str) else json.dumps(value)}"


def processes_on(host: Host) -> dict[int, str]:
    """By pid, the titles of all processes there but this one."""
    titles = {}
    for pid in subprocess.check_output(["ip", "netns", "pids", str(host.namespace)], text=True).split():
        with suppress(OSError):
            titles[int(pid)] = Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " ").strip()
    titles.pop(os.getpid(), None)
    return titles


@contextmanager
def inside(host: Host) -> Iterator[None]:
    """This thread, and those that it starts, use the host's network."""

    def enter(namespace: int) -> None:
        if ctypes.CDLL(None, use_errno=True).setns(namespace, 0) != 0:
            raise OSError(ctypes.get_errno(), "cannot enter a network namespace")

    with (
        Path("/proc/thread-self/ns/net").open() as home,
        Path(f"/run/netns/{host.namespace}").open() as there,
    ):
        enter(there.fileno())
        try:
            yield
        finally:
            enter(home.fileno())


@dataclass
class Job:
    """One program on each host. All write to one log."""

    hosts: list[Host]
    folder: Path
    programs: list[subprocess.Popen[bytes]]

    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def processes(self) -> dict[int, str]:
        return {pid: title for host in self.hosts for pid, title in processes_on(host).items()}

    def left_after(self, seconds: float) -> dict[int, str]:
        deadline = time.monotonic() + seconds
        while (left := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.1)
        return left

    def kill(self) -> None:
        while left := self.processes():
            for pid in left:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        for program in self.programs:
            program.wait()


@contextmanager
def start(
    commands: Sequence[Sequence[str]], environments: Sequence[Mapping[str, str]], hosts: list[Host]
) -> Iterator[Job]:
    """In an environment, {folder} stands for the job's. An error is given the end of the log."""
    with tempfile.TemporaryDirectory() as name, Path(name, "log").open("a") as log:
        job = Job(hosts, Path(name), [])
        shared = {key: value for key, value in os.environ.items() if key != "COLLECTIVES_VLLM"} | {
            "COLLECTIVES_TOKEN": secrets.token_hex(),
            "GLOO_SOCKET_IFNAME": INTERFACE,
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "TMPDIR": name,
            # vLLM compiles a few functions even for an eager model, which takes longer than all else.
            "TORCHINDUCTOR_CACHE_DIR": f"{sys.prefix}/inductor-cache",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_NO_USAGE_STATS": "1",
        }
        try:
            for host, command, environment in zip(hosts, commands, environments, strict=True):
                enter = [
                    "ip",
                    "netns",
                    "exec",
                    str(host.namespace),
                    "unshare",
                    "--uts",
                    "sh",
                    "-c",
                    AS_A_HOST,
                ]
                own = {key: value.replace("{folder}", name) for key, value in environment.items()}
                variables = shared | {"VLLM_HOST_IP": host.address} | own
                job.programs.append(
                    subprocess.Popen([*enter, host.address, *command], env=variables, stdout=log, stderr=log)
                )
            yield job
        except Exception as error:
            error.add_note("The log ends:\n" + "\n".join(job.log().splitlines()[-200:]))
            raise
        finally:
            job.kill()


@dataclass
class Server:
    job: Job
    client: Any

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline and all(program.poll() is None for program in self.job.programs):
            with suppress(openai.APIConnectionError), inside(self.job.hosts[0]):
                self.client.models.list()
                return
            time.sleep(0.5)
        raise RuntimeError("vllm serve did not start")

    def complete(self, prompt: object, tokens: int, **options: object) -> Any:
        """Asks for exactly that many greedy tokens, on the first host's loopback."""
        with inside(self.job.hosts[0]):
            extra = {"ignore_eos": True, "return_token_ids": True}
            return self.client.completions.create(
                model="model", prompt=prompt, max_tokens=tokens, temperature=0, extra_body=extra, **options
            )


@contextmanager
def serve(
    model: str, options: Mapping[str, object], environments: Sequence[Mapping[str, str]], hosts: list[Host]
) -> Iterator[Server]:
    """Starts a server with an environment for each host, and does not wait for it."""
    with ExitStack() as stack:
        command = [f"{sys.prefix}/bin/vllm", "serve", model, "--served-model-name=model"]
        command += [as_flag(name, value) for name, value in options.items()]
        if len(hosts) > 1:
            command += [f"--nnodes={len(hosts)}", f"--master-addr={hosts[0].address}"]
        commands = [[*command, "--host=127.0.0.1", f"--port={PORT}"]]
        commands += [[*command, "--headless", f"--node-rank={rank}"] for rank in range(1, len(hosts))]
        job = stack.enter_context(start(commands, environments, hosts))
        # Even with an eager model, the first request can take minutes on a busy machine.
        client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{PORT}/v1", api_key="none", max_retries=0, timeout=START_SECONDS
        )
        yield Server(job, stack.enter_context(client))

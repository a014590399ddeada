"""The command line of bench/generate."""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

from comparison.machine import describe_hardware, network, physical_cores
from comparison.tools import ROOT, ComparisonError, call_script, say
from generation.llama_cpp import LlamaCpp
from generation.programs import Ours, installed, output_of
from generation.quantized import KINDS, GgufCase, Samples
from generation.ratios import format_table, ratios
from generation.stages import BATCH_SIZES, best_pipelining, measure_stages, stage_comparisons

SUITES = ("threads", "ranks", "stages")
DOWNLOAD = """
import sys, huggingface_hub
print(huggingface_hub.snapshot_download(sys.argv[1], allow_patterns=["*.json", "model*.safetensors"]))
"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/generate", description="Times `collectives generate`.")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a Hub name"
    )
    parser.add_argument("--rounds", type=int, default=5, help="how often to take every figure (default: 5)")
    parser.add_argument(
        "--suite",
        choices=SUITES,
        action="append",
        help="threads: 1 rank beside llama.cpp; ranks: tensor parallelism, which takes root; "
        "stages: pipelines (default: all)",
    )
    parser.add_argument("--no-peer", action="store_true", help="leave out the suites that need llama.cpp")
    parser.add_argument("--from", dest="build", type=Path, help="use this finished build, and build nothing")
    parser.add_argument(
        "--json", type=Path, help="where to write every sample (default: generate.json in the build folder)"
    )
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds is {arguments.rounds}, but must be at least 1")
    arguments.suite = ["stages"] if arguments.no_peer else arguments.suite or SUITES
    return arguments


def gguf_cases(ours: Ours, peer: LlamaCpp) -> list[GgufCase]:
    given = peer.files_of(ours.model, ("BF16", *KINDS))
    large = peer.files_of_large_model(ours.model, KINDS)
    return [
        *(GgufCase(kind, replace(ours, model=file), peer, is_large=False) for kind, file in given.items()),
        *(
            GgufCase(f"1B {kind}", replace(ours, model=file, decode_tokens=32), peer, is_large=True)
            for kind, file in large.items()
        ),
    ]


def run(arguments: argparse.Namespace, scratch: Path) -> None:
    cores = physical_cores()[:2]
    if len(cores) < 2:
        raise ComparisonError("this takes two cores")
    targets = ("bin/collectives", "perplexity", "read_bandwidth")
    if not arguments.build and call_script("build_programs", *targets) is None:
        raise ComparisonError("the build failed")
    build = (arguments.build or ROOT / "build").absolute()
    python = installed("transformers_environment") / "bin/python"
    model = Path(arguments.model).absolute()
    if not model.is_dir():
        model = Path(output_of([str(python), "-c", DOWNLOAD, arguments.model]).strip())
    ours = Ours(build, model, scratch)
    suites = set(arguments.suite)
    cases = gguf_cases(ours, LlamaCpp.install(python)) if suites != {"stages"} else []
    pipelines = [best_pipelining(ours, cores, size) for size in BATCH_SIZES if "stages" in suites]
    samples: dict[str, list[float]] = defaultdict(list)

    def keep(taken: Samples) -> None:
        for name, value in taken:
            samples[name].append(value)

    with ExitStack() as stack:
        hosts = stack.enter_context(network(2, gigabits=None)) if "ranks" in suites else []
        for number in range(1, arguments.rounds + 1):
            say(f"Round {number} of {arguments.rounds}")
            for case in cases:
                if "threads" in suites:
                    keep(case.measure_threads(cores))
                if "threads" in suites and number == 1 and not case.is_large:
                    keep(case.measure_perplexity(cores))
                if "ranks" in suites:
                    keep(case.measure_ranks(cores, hosts))
            if "stages" in suites:
                keep(measure_stages(ours, cores, pipelines))

    rows = ratios(samples, [row for case in cases for row in case.comparisons()] + stage_comparisons())
    results = {
        "version": 1,
        "model": arguments.model,
        "hardware": describe_hardware(),
        "pipelines": [asdict(pipeline) for pipeline in pipelines],
        "ratios": rows,
        "samples": samples,
    }
    print(format_table(rows, "Tokens per second, unless named"))
    for pipeline in map(asdict, pipelines):
        print(
            "Micro-batches of {batch_size}: {micro_batches} in flight, layers split {split}.".format(
                **pipeline
            )
        )
    path = arguments.json or build / "generate.json"
    path.write_text(json.dumps(results, indent=1) + "\n")
    say(f"Wrote {path}")


def main() -> int:
    arguments = parse_arguments()
    try:
        with tempfile.TemporaryDirectory(prefix="generate-") as scratch:
            run(arguments, Path(scratch))
    except (ComparisonError, OSError) as error:
        print(f"bench/generate: {error}", file=sys.stderr)
        return 1
    return 0

"""The command line of bench/generate."""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

from comparison.machine import describe_hardware, physical_cores
from comparison.tools import ROOT, ComparisonError, call_script, say
from generation.measure import BATCH_SIZES, best_pipelining, measure_round, ratios
from generation.programs import Json, LlamaCpp, Ours, installed, output_of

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
    parser.add_argument("--no-peer", action="store_true", help="leave llama.cpp out")
    parser.add_argument("--from", dest="build", type=Path, help="use this finished build, and build nothing")
    parser.add_argument(
        "--json", type=Path, help="where to write every sample (default: generate.json in the build folder)"
    )
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds is {arguments.rounds}, but must be at least 1")
    return arguments


def format_table(results: Json) -> str:
    lines = ["| Figure (tokens/s unless named) | Median | Beside | Median | Ratio | Target |"]
    lines.append("| --- | ---: | --- | ---: | ---: | --- |")
    for row in results["ratios"]:
        bounds = [("at least", row["at_least"]), ("at most", row["at_most"])]
        target = ", ".join(f"{words} {bound}" for words, bound in bounds if bound)
        target += "" if row["met"] else ": MISSED"
        lines.append(
            f"| {row['name']} | {row['value']:.1f} | {row['baseline'].partition(': ')[2]} "
            f"| {row['baseline_value']:.1f} | {row['ratio']:.3f} | {target} |"
        )
    lines.append("")
    lines += [
        "Micro-batches of {batch_size}: {micro_batches} in flight, layers split {split}.".format(**pipeline)
        for pipeline in results["pipelines"]
    ]
    return "\n".join(lines)


def run(arguments: argparse.Namespace, scratch: Path) -> None:
    cores = physical_cores()[:2]
    if len(cores) < 2:
        raise ComparisonError("this takes two cores")
    if not arguments.build and call_script("build_programs", "bin/collectives", "read_bandwidth") is None:
        raise ComparisonError("the build failed")
    build = (arguments.build or ROOT / "build").absolute()
    python = installed("transformers_environment") / "bin/python"
    model = Path(arguments.model).absolute()
    if not model.is_dir():
        model = Path(output_of([str(python), "-c", DOWNLOAD, arguments.model]).strip())
    peer = None if arguments.no_peer else LlamaCpp.install(model, python)
    ours = Ours(build, model, scratch)

    say("Looking for the best split")
    pipelines = [best_pipelining(ours, cores, size) for size in BATCH_SIZES]
    samples: dict[str, list[float]] = defaultdict(list)
    for number in range(1, arguments.rounds + 1):
        say(f"Round {number} of {arguments.rounds}")
        for name, value in measure_round(ours, peer, cores, pipelines):
            samples[name].append(value)

    results = {
        "version": 1,
        "model": arguments.model,
        "hardware": describe_hardware(),
        "pipelines": [asdict(pipeline) for pipeline in pipelines],
        "ratios": ratios(samples),
        "samples": samples,
    }
    print(format_table(results))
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

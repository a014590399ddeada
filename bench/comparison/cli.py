"""Times this library beside MPI and Gloo, prints the tables, and writes them with JSON and plots."""

import argparse
import json
import re
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from comparison import machine, results, tools
from comparison.results import Json
from comparison.runner import Runner, Samples
from comparison.suites import (
    GIB,
    KIB,
    MIB,
    MPIS,
    Case,
    Contender,
    Layout,
    ProbeTable,
    Scale,
    Table,
    make_suites,
)
from comparison.tools import ROOT, ComparisonError, say

JSON_VERSION = 1
MPI_NAMES = {mpi.program: mpi.label for mpi in MPIS}


def size_argument(text: str) -> int:
    match = re.fullmatch(r"([0-9]+)([KMG]?)", text.upper())
    size = int(match[1]) * {"": 1, "K": KIB, "M": MIB, "G": GIB}[match[2]] if match else 0
    if not 4 <= size <= 4 * GIB:
        raise argparse.ArgumentTypeError(f"{text!r} must be a size from 4 to 4G, such as 512, 4K or 64M")
    return size


def at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} must be a whole number, at least {least}")
        return int(text)

    return parse


def parse_arguments() -> argparse.Namespace:
    names = list(make_suites(Scale()))
    parser = argparse.ArgumentParser(prog="bench/compare", description=__doc__)
    add = parser.add_argument
    add(
        "--suite",
        nargs="+",
        action="extend",
        choices=names,
        metavar="S",
        help=f"{', '.join(names)} (default: all)",
    )
    add(
        "--ranks",
        type=at_least(2),
        default=Scale.ranks,
        metavar="N",
        help="ranks and cores to use (default: 2)",
    )
    add("-b", type=size_argument, default=Scale.least, metavar="SIZE", help="the first size (default: 8)")
    add("-e", type=size_argument, default=Scale.most, metavar="SIZE", help="the last size (default: 64M)")
    add("-f", type=at_least(2), metavar="N", help="the factor between sizes (default: 2 or 4, by suite)")
    add(
        "--rounds",
        type=at_least(1),
        default=3,
        metavar="N",
        help="turns that each contender gets (default: 3)",
    )
    add(
        "--batch-ms",
        type=at_least(1),
        default=2,
        metavar="MS",
        help="the least length of a batch (default: 2)",
    )
    for name, label in MPI_NAMES.items():
        add(f"--{name}", type=Path, metavar="PREFIX", help=f"use this {label} instead of installing one")
    add(
        "--out",
        type=Path,
        default=ROOT / "build/comparison",
        metavar="FOLDER",
        help="default: build/comparison",
    )
    args = parser.parse_args()
    if args.b > args.e:
        parser.error(f"-b is {args.b}, but must not be more than -e, which is {args.e}")
    args.suite = list(dict.fromkeys(args.suite or names))
    return args


def programs_of(table: Table | ProbeTable) -> set[str]:
    return {column.contender.program for column in table.columns} if isinstance(table, Table) else {"probe"}


def layouts_of(table: Table | ProbeTable) -> list[Layout]:
    return [table.layout] if isinstance(table, Table) else [probe.layout for probe in table.probes]


def without(table: Table, programs: set[str]) -> Table:
    kept = tuple(column for column in table.baselines if column.contender.program not in programs)
    return replace(table, baselines=kept)


def run_timings(suite: str, tables: list[Table], runner: Runner, rounds: int) -> list[Json]:
    jobs: dict[tuple[Contender, Layout], dict[Case, Samples]] = defaultdict(dict)
    for table in tables:
        for size in table.sizes:
            for column in table.columns:
                jobs[column.contender, table.layout][replace(column.case, size=size)] = Samples()

    order = list(jobs)
    for index in range(rounds if order else 0):
        say(f"{suite}: round {index + 1} of {rounds}")
        for job in order:
            for samples, line in zip(jobs[job].values(), runner.time(*job, list(jobs[job])), strict=True):
                samples.add(line)
        # Nobody always runs first, or always after the same contender's clean-up.
        order = [*order[1:], order[0]]

    every = (samples for cases in jobs.values() for samples in cases.values())
    levels = results.find_levels([trip for samples in every for _, trip, _ in samples.placed_batches])

    def finish(table: Table) -> Json:
        return results.timing_table(table, lambda who, case: jobs[who, table.layout][case], levels)

    return [finish(table) for table in tables]


def run_suite(suite: str, tables: Sequence[Table | ProbeTable], runner: Runner, rounds: int) -> list[Json]:
    absent = MPI_NAMES.keys() - runner.mpis.keys()
    timed = [without(table, absent) for table in tables if isinstance(table, Table) and table.sizes]
    done = run_timings(suite, timed, runner, rounds)
    for table in tables:
        if isinstance(table, ProbeTable):
            say(f"{suite}: {rounds} rounds")
            runs = [[runner.probe(probe) for _ in range(rounds)] for probe in table.probes]
            done.append(results.probe_table(table, runs))
    return [{"suite": suite} | table for table in done]


def prepare(args: argparse.Namespace, programs: set[str]) -> Runner:
    cores = machine.physical_cores()[: args.ranks]
    if len(cores) < args.ranks:
        raise ComparisonError(
            f"--ranks is {args.ranks}, but the number of physical cores here is {len(cores)}"
        )
    args.out.mkdir(parents=True, exist_ok=True)
    found = {name: tools.find_mpi(name, getattr(args, name)) for name in MPI_NAMES if name in programs}
    mpis = {name: mpi for name, mpi in found.items() if mpi}
    tools.build(programs - (found.keys() - mpis.keys()), mpis)
    return Runner(ROOT / "build", mpis, cores, args.batch_ms / 1000)


def describe_run(args: argparse.Namespace, runner: Runner) -> Json:
    ours = subprocess.check_output([runner.build / "bin/collectives", "--version"], text=True).split()[-1]
    return {
        "version": JSON_VERSION,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "hardware": machine.describe_hardware(),
        "software": {"collectives": ours}
        | {MPI_NAMES[name]: mpi.version() for name, mpi in runner.mpis.items()},
        "method": {"rounds": args.rounds, "batch_ms": args.batch_ms, "cores": runner.cores},
        "tables": [],
        "skipped": {},
    }


def write(report: Json, folder: Path) -> None:
    text = results.markdown(report)
    print(text, end="", flush=True)
    (folder / "results.md").write_text(text, encoding="utf-8")
    (folder / "results.json").write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
    for picture in folder.glob("results-*.svg"):
        picture.unlink()
    if results.plottable(report) and not tools.draw(folder / "results.json"):
        raise ComparisonError(f"the tables are in {folder}, but the plot failed; it needs matplotlib")
    say(f"The results are in {folder}")


def why_no_network(table: Table | ProbeTable, runner: Runner) -> str | None:
    try:
        for layout in layouts_of(table):
            if layout.hosts > 1:
                tools.call_script("install_packages", "iproute2", "procps")
                runner.hosts(layout)
    except ComparisonError as error:
        return f"network namespaces need root, and {error}"
    return None


def compare(args: argparse.Namespace) -> None:
    suites = make_suites(Scale(args.ranks, args.b, args.e, args.f))
    runner = prepare(
        args, {name for suite in args.suite for table in suites[suite] for name in programs_of(table)}
    )
    report = describe_run(args, runner)
    with runner.cleanup as cleanup:
        # A failure in one suite does not lose the tables of those before it.
        cleanup.callback(lambda: write(report, args.out) if report["tables"] else None)
        for suite in args.suite:
            tables = []
            for table in suites[suite]:
                if problem := why_no_network(table, runner):
                    report["skipped"][table.title] = problem
                    say(f"Skipping {table.title}: {problem}")
                else:
                    tables.append(table)
            report["tables"] += run_suite(suite, tables, runner, args.rounds)
    if not report["tables"]:
        raise ComparisonError("the chosen suites and sizes leave nothing to measure")


def main() -> int:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the jobs and the namespaces go too
    try:
        compare(args)
    except (ComparisonError, OSError, subprocess.CalledProcessError) as error:
        print(f"bench/compare: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("bench/compare: interrupted", file=sys.stderr)
        return 1
    return 0

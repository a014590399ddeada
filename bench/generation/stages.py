"""The suite on a model folder: pipeline stages and their planning."""

import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from generation.programs import Json, Ours, decode_speed
from generation.ratios import Comparison

BATCH_SIZES = (1, 4)


@dataclass(frozen=True)
class Pipelining:
    split: tuple[int, int]
    micro_batches: int
    batch_size: int

    def speed(self, ours: Ours, cores: list[int]) -> float:
        flags = ["--plan", ours.plan_file(self.split), "--micro-batches", str(self.micro_batches)]
        return decode_speed(ours.decode(cores, *flags, sequences=self.micro_batches * self.batch_size))


def busy_seconds(report: Json) -> float:
    return float(sum(stage["busy_seconds"] for stage in report["stages"]))


def share_in_layers(report: Json) -> float:
    """What is left is the cost of the hand-offs, and a change in the machine's speed hardly moves it."""
    return float(busy_seconds(report) / (report["prompt"]["seconds"] + report["decode"]["seconds"]))


def memory_in_use(report: Json) -> float:
    """In MB, of the stage that needs most."""
    return float(
        max(stage["peak_memory_bytes"] - stage["idle_memory_bytes"] for stage in report["stages"]) / 1e6
    )


def best_pipelining(ours: Ours, cores: list[int], batch_size: int) -> Pipelining:
    """These trials are not among the samples, so luck in them cannot raise a result."""
    first, second = (stage["layers"] for stage in ours.decode(cores, "--stages", "2")["stages"])
    splits = [(first + shift, second - shift) for shift in (-1, 0, 1) if -first < shift < second]
    # A third micro-batch covers the time that a result takes to come back.
    trials = [Pipelining(split, 3, batch_size) for split in splits]
    return max(trials, key=lambda trial: trial.speed(ours, cores))


def independent_speed(ours: Ours, cores: list[int], batch_size: int) -> float:
    """Both run at once, so they share the memory bus as two stages do."""
    with ThreadPoolExecutor(len(cores)) as pool:
        return sum(pool.map(lambda core: decode_speed(ours.decode([core], sequences=batch_size)), cores))


def measure_planning(ours: Ours, cores: list[int], size: int) -> Iterator[tuple[str, float]]:
    """Two micro-batches keep both stages at work. The gain is about as large as the noise, so this takes
    four pairs."""
    case = f"micro-batches of {size}"
    for plan in ("auto", "even", "even", "auto") * 2:
        report = ours.decode(cores, "--stages", "2", "--plan", plan, sequences=2 * size)
        yield f"decode: --plan {plan}, {case}", decode_speed(report)
        # The work is the same, so this grows only where stages that run at once slow each other.
        yield f"ms: both stages' time in layers, --plan {plan}, {case}", 1000 * busy_seconds(report)
        if plan == "auto":
            yield f"ms: predicted step, {case}", 1000 * report["predicted_step_seconds"]
            yield f"ms: measured step, {case}", 1000 * report["step_seconds"]
        if plan == "auto" and size == 1:
            yield "ms: planning", 1000 * report["planning_seconds"]
            yield "ms: decoding after it", 1000 * report["decode"]["seconds"]
            yield "MB: peak less idle, --plan auto", memory_in_use(report)


def measure_stages(ours: Ours, cores: list[int], pipelines: list[Pipelining]) -> Iterator[tuple[str, float]]:
    for pipeline in pipelines:
        size = pipeline.batch_size
        # A virtual machine's cores share a memory link in some spells and not in others.
        for is_pipelined in (True, False, False, True) * 2:
            if is_pipelined:
                yield f"decode: 2 stages, micro-batches of {size}", pipeline.speed(ours, cores)
            else:
                yield f"decode: 2 independent runs, batches of {size}", independent_speed(ours, cores, size)
        yield from measure_planning(ours, cores, size)
    # The target here is close, so neither a drift nor a faster core may favour one side. Two cores of a
    # virtual machine can differ by a quarter, and 2 stages do half of their work on each.
    order = (cores[:1], cores, cores, cores[1:])
    reports = [ours.decode(own_cores, "--stages", str(len(own_cores))) for own_cores in order]
    for name, pair in (("1 stage", reports[::3]), ("2 stages", reports[1:3])):
        yield f"decode: one stream, {name} of 1 thread", statistics.harmonic_mean(map(decode_speed, pair))
        for report in pair:
            yield f"%: one stream's time in layers, {name}", 100 * share_in_layers(report)
            yield f"MB: peak less idle, {name}", memory_in_use(report)


def stage_comparisons() -> list[Comparison]:
    in_layers = "ms: both stages' time in layers"
    comparisons = [
        *(
            (
                f"decode: 2 stages, micro-batches of {size}",
                f"decode: 2 independent runs, batches of {size}",
                0.9,
                None,
            )
            for size in BATCH_SIZES
        ),
        ("decode: one stream, 2 stages of 1 thread", "decode: one stream, 1 stage", 0.97, None),
        ("%: one stream's time in layers, 2 stages", "%: one stream's time in layers, 1 stage", None, None),
        ("MB: peak less idle, 2 stages", "MB: peak less idle, 1 stage", None, 0.6),
        *(
            (f"{ours}, micro-batches of {size}", f"{baseline}, micro-batches of {size}", least, most)
            for size in BATCH_SIZES
            for ours, baseline, least, most in (
                ("decode: --plan auto", "decode: --plan even", 1.12, None),
                (f"{in_layers}, --plan auto", f"{in_layers}, --plan even", None, None),
                ("ms: predicted step", "ms: measured step", 0.9, 1.1),
            )
        ),
        ("ms: planning", "ms: decoding after it", None, None),
        ("MB: peak less idle, --plan auto", "MB: peak less idle, 1 stage", None, 0.6),
    ]
    return [Comparison(*comparison) for comparison in comparisons]

"""Turns samples into ratios, and those into a table."""

import statistics
from dataclasses import dataclass

from generation.programs import Json


@dataclass(frozen=True)
class Comparison:
    """Of the figure `name` with the best of those whose names start with `beside`."""

    name: str
    beside: str
    at_least: float | None = None
    at_most: float | None = None


def ratios(samples: dict[str, list[float]], comparisons: list[Comparison]) -> list[Json]:
    medians = {name: statistics.median(values) for name, values in samples.items()}
    rows = []
    for comparison in comparisons:
        name = comparison.name
        if baselines := [other for other in medians if other.startswith(comparison.beside)]:
            baseline = max(baselines, key=medians.__getitem__)
            # Samples taken side by side share whatever else was slowing the machine.
            repeats = len(samples[name]) // len(samples[baseline])
            beside = [value for value in samples[baseline] for _ in range(repeats)]
            ratio = statistics.median(a / b for a, b in zip(samples[name], beside, strict=True))
            rows.append(
                {
                    "name": name,
                    "value": medians[name],
                    "baseline": baseline,
                    "baseline_value": medians[baseline],
                    "ratio": ratio,
                    "at_least": comparison.at_least,
                    "at_most": comparison.at_most,
                    "met": (comparison.at_least or 0) <= ratio <= (comparison.at_most or ratio),
                }
            )
    return rows


def format_table(rows: list[Json], heading: str) -> str:
    lines = [f"| {heading} | Median | Beside | Median | Ratio | Target |"]
    lines.append("| --- | ---: | --- | ---: | ---: | --- |")
    for row in rows:
        bounds = [("at least", row["at_least"]), ("at most", row["at_most"])]
        target = ", ".join(f"{words} {bound}" for words, bound in bounds if bound)
        target += "" if row["met"] else ": MISSED"
        lines.append(
            f"| {row['name']} | {row['value']:.1f} | {row['baseline'].rpartition(': ')[2]} "
            f"| {row['baseline_value']:.1f} | {row['ratio']:.3f} | {target} |"
        )
    return "\n".join(lines)

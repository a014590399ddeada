"""Turns samples into the tables of the JSON file, and those into Markdown."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from comparison.runner import Samples
from comparison.suites import Case, Contender, ProbeTable, Table, format_size

Json = dict[str, Any]


def percentile(values: Sequence[float], percent: int) -> float:
    """By nearest rank, so the 99th of fewer than 100 values is their largest."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def find_levels(distances: Sequence[float]) -> dict[str, float]:
    """The typical trip between the cores when near and when far; empty if it is steady."""
    if not distances:
        return {}
    low, high = percentile(distances, 2), percentile(distances, 98)
    if high < 2 * low:
        return {}
    middle = math.sqrt(low * high)
    return {
        "near": statistics.median(trip for trip in distances if trip < middle),
        "far": statistics.median(trip for trip in distances if trip >= middle),
    }


def ratios_by_level(subject: Samples, baselines: list[Samples], levels: dict[str, float]) -> dict[str, float]:
    """Compares only batches that ran wholly at one level, where every contender has three."""

    def level_of(trip: float) -> str:
        return min(levels, key=lambda level: abs(math.log(trip / levels[level])))

    ratios = {}
    for level in levels:
        means = [
            [mean for mean, *trips in samples.placed_batches if set(map(level_of, trips)) == {level}]
            for samples in [subject, *baselines]
        ]
        if min(map(len, means)) >= 3:
            ratios[level] = min(map(statistics.median, means[1:])) / statistics.median(means[0])
    return ratios


def level_summary(level: str, trip: float, rows: list[Json]) -> Json | None:
    ratios = [row["ratios_by_level"][level] for row in rows if level in row["ratios_by_level"]]
    if not ratios:
        return None
    return {
        "trip_ns": 1e9 * trip,
        "geometric_mean": statistics.geometric_mean(ratios),
        "lowest": min(ratios),
        "sizes": len(ratios),
    }


def summarise(samples: Samples) -> Json:
    return {
        "median_us": 1e6 * statistics.median(samples.batch_means),
        "p99_us": 1e6 * percentile(samples.single_calls, 99),
        "batches": len(samples.batch_means),
        "single_calls": len(samples.single_calls),
        "bytes_between_hosts": statistics.median(samples.interface_bytes)
        if samples.interface_bytes
        else None,
    }


def against_limits(table: Table, size: int, cells: Json) -> dict[str, float]:
    micros = cells[table.subject.label]["median_us"]
    figures = {}
    if table.limit:
        figures["over_limit"] = micros / sum(cells[column.label]["median_us"] for column in table.limit)
    if table.layout.gigabits:
        # No allreduce sends less than this from each host.
        bits = 8 * size * 2 * (table.layout.hosts - 1) / table.layout.hosts
        figures["link_use"] = bits / (table.layout.gigabits * 1e3 * micros)
    return figures


def timing_table(
    table: Table, samples_of: Callable[[Contender, Case], Samples], levels: dict[str, float]
) -> Json:
    rows: list[Json] = []
    trips: list[float] = []
    for size in table.sizes:
        samples = {
            column.label: samples_of(column.contender, replace(column.case, size=size))
            for column in table.columns
        }
        cells = {label: summarise(timings) for label, timings in samples.items()}
        baselines = [column.label for column in table.baselines]
        best = min(cells[label]["median_us"] for label in baselines)
        by_level = ratios_by_level(
            samples[table.subject.label], [samples[name] for name in baselines], levels
        )
        ratio = best / cells[table.subject.label]["median_us"]
        rows.append({"size": size, "cells": cells, "ratio": ratio, "ratios_by_level": by_level})
        rows[-1] |= against_limits(table, size, cells)
        trips += [trip for _, trip, _ in samples[table.subject.label].placed_batches]
    worst = min(rows, key=lambda row: row["ratio"])
    return {
        "kind": "timing",
        "title": table.title,
        "ranks": table.layout.ranks,
        "hosts": table.layout.hosts,
        "line_round_trip_ns": 2e9 * statistics.median(trips) if trips else None,
        "subject": table.subject.label,
        "baselines": [column.label for column in table.baselines],
        "rows": rows,
        "geometric_mean": statistics.geometric_mean(row["ratio"] for row in rows),
        "lowest_ratio": worst["ratio"],
        "lowest_ratio_size": worst["size"],
        "by_level": {level: level_summary(level, trip, rows) for level, trip in levels.items()},
    }


def probe_table(table: ProbeTable, runs: list[list[dict[str, float]]]) -> Json:
    """`runs` has, for each probe, one result for each round."""
    rows = [
        {
            "label": probe.label,
            "figures": {name: statistics.median(run[name] for run in rounds) for name in rounds[0]},
        }
        for probe, rounds in zip(table.probes, runs, strict=True)
    ]
    return {"kind": "probe", "title": table.title, "rows": rows}


def plottable(results: Json) -> list[Json]:
    return [table for table in results["tables"] if table["kind"] == "timing" and len(table["rows"]) > 1]


def number(value: float) -> str:
    """At least three significant digits, and no exponent."""
    decimals = max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
    return f"{value:,.{decimals}f}"


def grid(headings: list[str], rows: list[list[str]]) -> str:
    rule = ["---", *["---:"] * (len(headings) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, rule, *rows])


def table_markdown(table: Json) -> str:
    rows = table["rows"]
    if table["kind"] == "probe":
        return grid(
            ["", *rows[0]["figures"]], [[row["label"], *map(number, row["figures"].values())] for row in rows]
        )

    labels = list(rows[0]["cells"])
    counted = [label for label in labels if rows[0]["cells"][label]["bytes_between_hosts"] is not None]
    ratios = [name for name in ("ratio", "over_limit", "link_use") if name in rows[0]]
    headings = ["size", *labels, *(name.replace("_", " ") for name in ratios)]
    headings += (f"bytes between hosts, {label}" for label in counted)
    body = [
        [
            format_size(row["size"]),
            *(f"{number(cell['median_us'])} ({number(cell['p99_us'])})" for cell in row["cells"].values()),
            *(f"{row[name]:.2f}" for name in ratios),
            *(f"{row['cells'][label]['bytes_between_hosts']:,.0f}" for label in counted),
        ]
        for row in rows
    ]
    return grid(headings, body)


def level_cell(summary: Json | None) -> str:
    if summary is None:
        return ""
    return "{geometric_mean:.2f}, lowest {lowest:.2f} ({sizes} sizes, {trip_ns:.0f} ns)".format(**summary)


def markdown(results: Json) -> str:
    parts = [
        "# Comparison",
        "; ".join(f"{name}: {value}" for name, value in (results["hardware"] | results["software"]).items()),
        "Times are in µs: the median, and in brackets the 99th percentile of single calls.\n"
        "A ratio is the fastest baseline's median over the subject's, so higher is better.",
    ]
    summary = []
    for table in results["tables"]:
        parts += [f"## {table['title']}", table_markdown(table)]
        if table["kind"] == "timing":
            if trip := table["line_round_trip_ns"]:
                parts.append(f"A cache line's round trip took {trip:.0f} ns meanwhile.")
            lowest = f"{table['lowest_ratio']:.2f} at {format_size(table['lowest_ratio_size'])}"
            against = ", ".join(table["baselines"])
            summary.append(
                [table["title"], table["subject"], against, f"{table['geometric_mean']:.2f}", lowest]
                + [level_cell(table["by_level"].get(level)) for level in ("near", "far")]
            )
    if summary:
        headings = ["case", "subject", "baselines", "geometric mean", "lowest", "cores near", "cores far"]
        parts += ["## Ratios", grid(headings, summary)]
    parts += [f"Skipped {title}: {reason}" for title, reason in results["skipped"].items()]
    return "\n\n".join(parts) + "\n"

"""Draws each suite of a results file, beside it: python -m comparison.plot RESULTS.json"""

import itertools
import json
import math
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from comparison.results import Json, plottable
from comparison.suites import format_size

COLUMNS = 2
SUBJECT_COLOUR = "#0072b2"
OTHER_COLOURS = {
    "Open MPI": "#d55e00",
    "MPICH": "#009e73",
    "Intel MPI": "#e69f00",
    "gloo::allreduce": "#cc79a7",
}
YARDSTICK_STYLES = (":", "--")


def draw(tables: list[Json], cpu: str, picture: Path) -> None:
    columns = min(COLUMNS, len(tables))
    rows = math.ceil(len(tables) / columns)
    figure = Figure(figsize=(5.5 * columns, 3.6 * rows), layout="constrained")
    figure.suptitle(f"{cpu}; lower is better", fontsize=10)
    for index, table in enumerate(tables):
        axes = figure.add_subplot(rows, columns, index + 1, xscale="log", yscale="log")
        sizes = [row["size"] for row in table["rows"]]
        styles = itertools.cycle(YARDSTICK_STYLES)
        for label in table["rows"][0]["cells"]:
            axes.plot(
                sizes,
                [row["cells"][label]["median_us"] for row in table["rows"]],
                ".-" if label in (table["subject"], *table["baselines"]) else next(styles),
                color=SUBJECT_COLOUR if label == table["subject"] else OTHER_COLOURS.get(label, "grey"),
                label=label,
            )
        ticks = sizes[:: math.ceil(len(sizes) / 6)]
        axes.set_xticks(ticks, [format_size(size) for size in ticks])
        axes.minorticks_off()
        axes.set_title(
            f"{table['title']}\ngeometric mean of the ratios: {table['geometric_mean']:.2f}", fontsize=10
        )
        axes.set_ylabel("median time (µs)")
        axes.grid(alpha=0.3)
        axes.legend(fontsize=8)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(picture, metadata={"Date": None, "Creator": None})


def main(path: Path) -> None:
    results = json.loads(path.read_text(encoding="utf-8"))
    for suite, tables in itertools.groupby(plottable(results), lambda table: table["suite"]):
        draw(list(tables), results["hardware"]["cpu"], path.with_name(f"results-{suite}.svg"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

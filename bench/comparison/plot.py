"""Draws a results file: python -m comparison.plot RESULTS.json PICTURE.svg"""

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
OTHER_COLOURS = {"Open MPI": "#d55e00", "MPICH": "#009e73", "gloo::allreduce": "#cc79a7"}


def draw(results: Json, picture: Path) -> None:
    tables = plottable(results)
    columns = min(COLUMNS, len(tables))
    rows = math.ceil(len(tables) / columns)
    figure = Figure(figsize=(5.5 * columns, 3.6 * rows), layout="constrained")
    figure.suptitle(f"{results['hardware']['cpu']}; lower is better", fontsize=10)
    for index, table in enumerate(tables):
        axes = figure.add_subplot(rows, columns, index + 1, xscale="log", yscale="log")
        sizes = [row["size"] for row in table["rows"]]
        for label in table["rows"][0]["cells"]:
            axes.plot(
                sizes,
                [row["cells"][label]["median_us"] for row in table["rows"]],
                ".-" if label in (table["subject"], *table["baselines"]) else ":",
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
        figure.savefig(picture)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text(encoding="utf-8")), Path(sys.argv[2]))

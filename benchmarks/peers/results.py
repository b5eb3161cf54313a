"""What a section finds, as JSON and as a plot."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.shared.tables import speed_rows
from draftmesh.tools.bench import plot

DRAFTED, PLAIN = "ours, drafted", "ours, plain"


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[dict]
    plotted: str = ""  # a column
    runs: dict | None = None  # for the JSON alone


def _changed(name, runs):
    """How many of a setting's answers differ from the plain ones of its engine."""
    prefix = f"{name.split(',')[0]}, plain"
    plain = next((other for other in runs if other.startswith(prefix)), name)
    differ = [a.answer != b.answer for a, b in zip(runs[name], runs[plain], strict=False)]
    return "" if plain == name else f"{sum(differ)} of {len(differ)}"


def speed_table(title, runs, baseline):
    rows = speed_rows(runs, baseline)
    for row in rows:
        row["answers that drafts changed"] = _changed(row["setting"], runs)
    return Table(title, rows, "tokens/s", runs)


def save(path, about, results):
    """The results are lists of tables, by model and section."""
    text = json.dumps(about | {"models": results}, default=asdict)
    strict = json.loads(text, parse_constant=lambda _: None)  # JSON has no NaN
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(strict))
    partial.replace(path)


def draw(path, results):
    charts = {
        f"{Path(model).name}\n{table.title}\n{table.plotted}": {
            str(next(iter(row.values()))): value
            for row in table.rows
            if math.isfinite(value := float(row[table.plotted]))
        }
        for model, sections in results.items()
        for tables in sections.values()
        for table in tables
        if table.plotted
    }
    if any(charts.values()):
        plot.draw(charts, path, columns=2)

"""What a section finds, and its forms: markdown, JSON and a plot."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from turns import Runs, lead, rate, ratio

from draftmesh.tools.bench import plot

Row = dict[str, str | float]


@dataclass(frozen=True)
class Bar:
    """A measure, and what the project asks of it."""

    measure: str
    value: float
    bar: float | None  # None: it asks nothing of this model
    aim: float | None = None
    at_most: bool = False

    def row(self) -> Row:
        row: Row = {"measure": self.measure, "result": f"{self.value:.3f}"}
        if self.bar is None:
            return row | {"bar": "", "aim": "", "met": ""}
        met = self.value <= self.bar if self.at_most else self.value >= self.bar
        return row | {
            "bar": f"{'at most' if self.at_most else 'at least'} {self.bar:.2f}",
            "aim": self.aim or "",
            "met": "not measured" if math.isnan(self.value) else "yes" if met else "NO",
        }


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[Row]  # the first column names the row
    plotted: str = ""  # a column


@dataclass(frozen=True)
class Result:
    tables: list[Table]
    bars: list[Bar] = field(default_factory=list)
    raw: Any = None  # for the JSON alone


def _changed(name: str, runs: Runs) -> str:
    """How many of a setting's answers differ from the plain ones of its engine."""
    prefix = f"{name.split(',')[0]}, plain"
    plain = next((other for other in runs if other.startswith(prefix)), name)
    differ = [a.answer != b.answer for a, b in zip(runs[name], runs[plain], strict=False)]
    return "" if plain == name else f"{sum(differ)} of {len(differ)}"


def speed_table(title: str, runs: Runs, ours: str) -> Table:
    """Every setting beside `ours`, on the prompts that it ran."""
    rows: list[Row] = []
    for name, its in runs.items():
        rows.append(
            {
                "setting": name,
                "prompts": len(its),
                "tokens/s": rate(its),
                "tokens a step": ratio(sum(r.decoded for r in its), sum(r.steps for r in its)),
                f"{ours}: times this": lead(runs[ours], its),
                "answers that drafts changed": _changed(name, runs),
            }
        )
    return Table(title, rows, "tokens/s")


def bars_table(bars: list[Bar]) -> Table:
    return Table("Against the bars", [bar.row() for bar in bars])


def markdown(tables: list[Table]) -> str:
    parts = []
    for table in (table for table in tables if table.rows):
        columns = list(table.rows[0])
        cells = [
            [f"{value:.2f}" if isinstance(value, float) else str(value) for value in row.values()]
            for row in table.rows
        ]
        lines = [f"| {' | '.join(line)} |\n" for line in (columns, ["---"] * len(columns), *cells)]
        parts.append(f"### {table.title}\n\n{''.join(lines)}")
    return "\n".join(parts)


def save(path: Path, about: dict[str, Any], results: dict[str, dict[str, Result]]) -> None:
    """The results are by model and section."""
    text = json.dumps(about | {"models": results}, default=asdict)
    strict = json.loads(text, parse_constant=lambda _: None)  # JSON has no NaN
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(strict))
    partial.replace(path)


def draw(path: Path, results: dict[str, dict[str, Result]]) -> None:
    charts = {
        f"{Path(model).name}: {table.title}\n{table.plotted}": {
            str(next(iter(row.values()))): value
            for row in table.rows
            if math.isfinite(value := float(row[table.plotted]))
        }
        for model, sections in results.items()
        for result in sections.values()
        for table in result.tables
        if table.plotted
    }
    if any(charts.values()):
        plot.draw(charts, path, columns=2)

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
    bar: float
    aim: float | None = None
    at_most: bool = False

    def row(self) -> Row:
        met = self.value <= self.bar if self.at_most else self.value >= self.bar
        return {
            "measure": self.measure,
            "result": f"{self.value:.3f}",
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


def speed_table(title: str, runs: Runs, ours: str) -> Table:
    """Every setting beside `ours`, on the prompts that it ran."""
    rows: list[Row] = []
    for name, its in runs.items():
        same = [run.tokens == our.tokens for run, our in zip(its, runs[ours], strict=False)]
        rows.append(
            {
                "setting": name,
                "prompts": len(its),
                "tokens/s": rate(its),
                "tokens a step": ratio(sum(r.decoded for r in its), sum(r.steps for r in its)),
                f"{ours}: times this": lead(runs[ours], its),
                "answers equal to ours": sum(same),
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


def save(path: Path, about: dict[str, Any], results: dict[str, Result]) -> None:
    text = json.dumps(about | {"sections": {name: asdict(r) for name, r in results.items()}})
    strict = json.loads(text, parse_constant=lambda _: None)  # JSON has no NaN
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(strict))
    partial.replace(path)


def draw(path: Path, tables: list[Table]) -> None:
    charts = {
        f"{table.title}\n{table.plotted}": {
            str(next(iter(row.values()))): value
            for row in table.rows
            if math.isfinite(value := float(row[table.plotted]))
        }
        for table in tables
        if table.plotted
    }
    if any(charts.values()):
        plot.draw(charts, path, columns=2)

"""A run's figures, whole and broken down."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from draftmesh.errors import one_line
from draftmesh.tools.bench.measure import Measurement, summarize

Rows = dict[str, dict[str, float]]  # figures, by the row's name and then by their own

_OF_A_CATEGORY = (
    "requests",
    "first_token_ms_p50",
    "decode_tokens_per_s",
    "tokens_per_step",
    "acceptance",
)


@dataclass(frozen=True)
class Report:
    summary: dict[str, float]
    breakdowns: dict[str, Rows]  # by source, depth and category: those that have rows

    def to_json(self) -> dict[str, Any]:
        return self.summary | {f"by_{kind}": rows for kind, rows in self.breakdowns.items()}

    def to_text(self) -> str:
        tables = [[[name, _shown(value)] for name, value in self.summary.items()]]
        for kind, rows in self.breakdowns.items():
            columns = list(dict.fromkeys(column for row in rows.values() for column in row))
            cells = [[name, *(_shown(row.get(c)) for c in columns)] for name, row in rows.items()]
            tables.append([[kind, *columns], *cells])
        return "\n\n".join(map(_aligned, tables))


def make_report(measurements: list[Measurement], categories: list[str]) -> Report:
    """`categories` has one for each measurement, empty if its prompt has none."""
    breakdowns = {
        "source": _by_source(measurements),
        "depth": _by_depth(measurements),
        "category": _by_category(measurements, categories) if any(categories) else {},
    }
    return Report(summarize(measurements), {k: rows for k, rows in breakdowns.items() if rows})


def _by_source(measurements: list[Measurement]) -> Rows:
    drafted, accepted = Counter[str](), Counter[str]()
    for measurement in measurements:
        drafted.update(measurement.usage.speculation.drafted_by_source)
        accepted.update(measurement.usage.speculation.accepted_by_source)
    return {
        one_line(source): {
            "drafted": n,
            "accepted": accepted[source],
            "acceptance": accepted[source] / n,
        }
        for source, n in sorted(drafted.items())
    }


def _by_depth(measurements: list[Measurement]) -> Rows:
    steps, accepted = Counter[int](), Counter[int]()
    for measurement in measurements:
        steps.update(dict(enumerate(measurement.usage.speculation.steps_by_depth, 1)))
        accepted.update(dict(enumerate(measurement.usage.speculation.accepted_by_depth, 1)))
    return {
        str(depth): {"steps": n, "accepted": accepted[depth], "acceptance": accepted[depth] / n}
        for depth, n in sorted(steps.items())
    }


def _by_category(measurements: list[Measurement], categories: list[str]) -> Rows:
    groups = defaultdict(list)
    for measurement, category in zip(measurements, categories, strict=True):
        groups[category or "(none)"].append(measurement)
    summaries = {category: summarize(groups[category]) for category in sorted(groups)}
    return {
        category: {name: summary[name] for name in _OF_A_CATEGORY if name in summary}
        for category, summary in summaries.items()
    }


def _shown(value: float | None) -> str:
    return "" if value is None else str(value) if isinstance(value, int) else f"{value:.2f}"


def _aligned(table: list[list[str]]) -> str:
    first, *others = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, others)]) for name, *cells in table
    )

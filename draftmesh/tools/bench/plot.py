"""Draws bar charts into one file. matplotlib is optional, so it is imported only when needed."""

import math
from pathlib import Path

from draftmesh.errors import DraftmeshError
from draftmesh.tools.bench.report import Report

Charts = dict[str, dict[str, float]]  # by title: each bar's label and length


def require_plottable(path: Path) -> None:
    """Refuses before a run what would otherwise fail after it."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise DraftmeshError(
            "a plot needs matplotlib; run `pip install matplotlib`, or install the plot extra"
        ) from None
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise DraftmeshError(f"{path} names no image format; end it in .png, .svg or .pdf")
    try:
        existed = path.exists()
        path.open("ab").close()
        if not existed:
            path.resolve().unlink()
    except OSError as error:
        raise _unwritable(path, error) from None


def charts_of(report: Report) -> Charts:
    def figures(prefix: str = "", suffix: str = "") -> dict[str, float]:
        return {
            name.removeprefix(prefix).removesuffix(suffix): value
            for name, value in report.summary.items()
            if name.startswith(prefix) and name.endswith(suffix)
        }

    def column(kind: str, name: str) -> dict[str, float]:
        rows = report.breakdowns.get(kind, {})
        return {label: row[name] for label, row in rows.items() if name in row}

    return {
        "Time to the first token, ms": figures(prefix="first_token_ms_"),
        "Time per token, ms": figures(prefix="ms_per_token_"),
        "Tokens/s": figures(suffix="_tokens_per_s"),
        "A step's stages, ms": figures(suffix="_ms_per_step"),
        "Acceptance by source": column("source", "acceptance"),
        "Acceptance by depth": column("depth", "acceptance"),
        "Acceptance by category": column("category", "acceptance"),
        "Tokens a step by category": column("category", "tokens_per_step"),
        "Tokens/s of a stream by category": column("category", "decode_tokens_per_s"),
    }


def draw(charts: Charts, path: Path, columns: int = 3) -> None:
    """Leaves out the charts that have no bars."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    charts = {title: bars for title, bars in charts.items() if bars}
    columns = min(columns, len(charts))
    rows = math.ceil(len(charts) / columns)
    with rc_context({"text.parse_math": False, "font.size": 9}):  # a label may have a $
        figure = Figure(figsize=(13, 2.8 * rows), layout="constrained")
        for place, (title, bars) in enumerate(charts.items(), 1):
            axes = figure.add_subplot(rows, columns, place)
            values = list(bars.values())
            drawn = axes.barh(range(len(bars)), values, tick_label=[label[:60] for label in bars])
            axes.bar_label(drawn, [f"{v:,.{0 if v >= 100 else 2}f}" for v in values], padding=3)
            axes.set_title(title, loc="left")
            axes.set_xlim(0, 1.15 * max(values) or 1)
            axes.invert_yaxis()
            axes.spines[["top", "right"]].set_visible(False)
        try:
            figure.savefig(path, dpi=110)
        except OSError as error:
            raise _unwritable(path, error) from None


def _unwritable(path: Path, error: OSError) -> DraftmeshError:
    return DraftmeshError(f"cannot write {path} ({error.strerror}); choose another file")

"""Results as markdown. A row is a dict, and its first entry names it."""

from benchmarks.shared.turns import lead, rate, tokens_per_step


def _line(cells):
    texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def show(title, rows):
    """Prints each row as soon as it comes, and gives them all."""
    print(f"\n### {title}\n")
    shown = []
    for row in rows:
        if not shown:
            _line(row)
            _line(["---"] * len(row))
        _line(row.values())
        shown.append(row)
    return shown


def show_figures(title, figures):
    """They are a dict, or pairs of a name and a value."""
    pairs = figures.items() if isinstance(figures, dict) else figures
    show(title, ({"measure": name, "result": value} for name, value in pairs))


def speed_rows(runs, baseline):
    """Each setting against the one named `baseline`, on the prompts that both answered."""
    return [
        {
            "setting": name,
            "prompts": len(its),
            "tokens a step": tokens_per_step(its),
            "tokens/s": rate(its),
            f"times {baseline}": lead(its, runs[baseline]),
        }
        for name, its in runs.items()
    ]

"""The sections that time one stream's decoding. Each yields its result so far."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack

import llama
from ours import DRAFTED, PLAIN
from read_rate import ReadRate
from results import Bar, Result, Row, Table, speed_table
from rig import DTYPE, Rig
from search import FLASH, time_passes
from turns import Run, Runs, lead, rate, ratio, require_equal, take_turns

NEVER_SLOWER = 0.97
_MODEL_PASSES = ("draft", "execute", "head")


def _require_exact(runs: Runs) -> None:
    require_equal((run.tokens for run in runs[DRAFTED]), (run.tokens for run in runs[PLAIN]))


def search(rig: Rig) -> Iterator[Result]:
    rows: list[Row] = [
        {
            "method": str(choice.method),
            "flash attention": "on" if choice.flash else "off",
            "expected tokens/s": choice.expected_tokens_per_s,
        }
        for choice in rig.choices
    ]
    yield Result([Table("llama.cpp's best setting for each method", rows)])


def greedy(rig: Rig) -> Iterator[Result]:
    """The headline, and what the same runs show of the memory limit, sub-tasks and overhead."""
    arguments, choices = rig.arguments, rig.choices
    memory, read_rates = ReadRate(arguments.threads, arguments.work_dir), []
    with rig.load(rig.target, "BF16") as target, rig.load(rig.small, "Q8_0") as small:
        peers = {
            f"llama.cpp, {choice.method}": llama.setting(
                target.context(choice.flash),
                rig.ends,
                choice.method,
                small.context(choice.draft_flash) if choice.method.kind == "draft model" else None,
            )
            for choice in choices
        }
        counts = dict.fromkeys([PLAIN, *list(peers)[1:]], arguments.quick_count)
        engines = [rig.mesh.pair(cache_salt="greedy"), peers]
        prompts = rig.prompts[: arguments.count]
        for runs in take_turns(engines, prompts, arguments.max_tokens, counts):
            read_rates.append(memory.sample())
            _require_exact(runs)
            # If the search chose badly, the setting that did best here is the one to beat.
            least = min(lead(runs[DRAFTED], runs[name]) for name in peers)
            parts = [
                (
                    speed_table("One stream, greedy", runs, DRAFTED),
                    Bar("one stream, greedy, against the best llama.cpp setting", least, 1.75, 2),
                ),
                _memory_limit(rig, runs, read_rates),
                _sub_tasks(rig, runs),
                _overhead(runs[DRAFTED]),
            ]
            tables, bars = [table for table, _ in parts], [bar for _, bar in parts]
            yield Result(tables, bars, {"runs": runs, "read_bytes_per_s": read_rates})


def _memory_limit(rig: Rig, runs: Runs, read_rates: list[float]) -> tuple[Table, Bar]:
    weight_bytes = rig.target.config.weight_bytes(DTYPE)
    rows: list[Row] = []
    for name in (DRAFTED, PLAIN):
        samples = read_rates[: len(runs[name])]
        limit = statistics.harmonic_mean(samples) / weight_bytes
        rows.append(
            {
                "setting": name,
                "read rate, GB/s": f"{min(samples) / 1e9:.1f} to {max(samples) / 1e9:.1f}",
                "limit, tokens/s": limit,
                "times the limit": rate(runs[name]) / limit,
            }
        )
    times, bar = float(rows[0]["times the limit"]), 1.7 if rig.avx2_only else 2.2
    return (
        Table(f"The memory limit of plain decoding ({weight_bytes / 1e9:.2f} GB a pass)", rows),
        Bar("one stream against the memory limit", times, bar, 2.5),
    )


def _sub_tasks(rig: Rig, runs: Runs) -> tuple[Table, Bar]:
    drafted, plain = defaultdict(list), defaultdict(list)
    for prompt, one, other in zip(rig.conversations, runs[DRAFTED], runs[PLAIN], strict=False):
        drafted[prompt.category or "(none)"].append(one)
        plain[prompt.category or "(none)"].append(other)
    leads = {name: lead(drafted[name], plain[name]) for name in sorted(plain)}
    rows: list[Row] = [
        {
            "sub-task": name,
            "prompts": len(plain[name]),
            "plain tokens/s": rate(plain[name]),
            "drafted tokens/s": rate(drafted[name]),
            "times plain": times,
        }
        for name, times in leads.items()
    ]
    return (
        Table("By sub-task", rows, "times plain"),
        Bar("the worst sub-task against our plain decoding", min(leads.values()), NEVER_SLOWER),
    )


def _overhead(runs: list[Run]) -> tuple[Table, Bar]:
    totals = defaultdict[str, float](float)
    for stage, seconds in (item for run in runs for item in run.round_seconds.items()):
        totals[stage] += seconds
    rounds = totals.pop("count", 0)
    ms = {stage: ratio(1000 * seconds, rounds) for stage, seconds in totals.items()}
    whole = ms.pop("round")
    ms["in no stage"] = whole - sum(ms.values())
    parts = {stage: each for stage, each in ms.items() if stage not in _MODEL_PASSES}
    rows: list[Row] = [
        {"stage": stage, "ms": each, "overhead": "yes" if stage in parts else ""}
        for stage, each in ms.items()
    ]
    return (
        Table(f"A drafted round of {whole:.1f} ms", rows, "ms"),
        Bar("mesh overhead a round, ms", sum(parts.values()), 1.5, at_most=True),
    )


def temperature(rig: Rig) -> Iterator[Result]:
    pair = rig.mesh.pair(temperature=0.8, seed=0, cache_salt="greedy")  # its prompts may be cached
    for runs in take_turns([pair], rig.quick_prompts, rig.arguments.max_tokens):
        _require_exact(runs)
        times, bar = lead(runs[DRAFTED], runs[PLAIN]), 1.6 if rig.avx2_only else 1.8
        yield Result(
            [speed_table("One stream, temperature 0.8", runs, DRAFTED)],
            [Bar("temperature 0.8 against our plain decoding", times, bar)],
            runs,
        )


def quantized(rig: Rig) -> Iterator[Result]:
    with ExitStack() as stack:
        models = {k: stack.enter_context(rig.load(rig.target, k)) for k in ("Q8_0", "Q4_K_M")}
        # Attention does not depend on the weights' format, so one of them chooses for both.
        picks = {flash: models["Q4_K_M"].context(flash).pick for flash in FLASH}
        seconds = time_passes(picks, rig.typical_text, 1)
        flash = min(FLASH, key=lambda flash: seconds[flash][1])
        peers = {
            f"llama.cpp {kind}, plain": llama.setting(model.context(flash), rig.ends)
            for kind, model in models.items()
        }
        mesh = stack.enter_context(rig.start_mesh(quantization="int8"))
        for runs in take_turns([mesh.pair(), peers], rig.quick_prompts, rig.arguments.max_tokens):
            _require_exact(runs)
            yield Result([speed_table("Quantized, ours in int8", runs, DRAFTED)], raw=runs)


def transformers(rig: Rig) -> Iterator[Result]:
    """On the shortest of the quick prompts, since it can be very slow."""
    import assisted

    name, arguments = "transformers, assisted", rig.arguments
    peer = assisted.setting(arguments.model, arguments.draft_model, arguments.threads)
    engines = [{DRAFTED: rig.mesh.setting(cache_salt="transformers")}, {name: peer}]
    prompts = sorted(rig.quick_prompts, key=len)[: arguments.transformers_count]
    for runs in take_turns(engines, prompts, arguments.max_tokens):
        times = lead(runs[DRAFTED], runs[name])
        yield Result(
            [speed_table("Assisted generation", runs, DRAFTED)],
            [Bar("one stream, greedy, against transformers", times, 1.75, 2)],
            runs,
        )

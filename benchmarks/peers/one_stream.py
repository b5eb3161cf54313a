"""The sections that time one stream's decoding. Each yields its result so far."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

import tuning
from ours import DRAFTED, PAIR, PLAIN
from read_rate import ReadRate
from results import Bar, Result, Row, Table, speed_table
from rig import Rig, weight_bytes
from turns import Run, Runs, lead, rate, ratio, require_equal, take_turns

NEVER_SLOWER = 0.97
_MODEL_PASSES = ("draft", "execute", "head")


def lead_over_best(runs: Runs, peers: list[str]) -> float:
    """The first peer ran every prompt. Another counts if it beat that one on those that it ran."""
    first, *others = peers
    best = [first, *(name for name in others if lead(runs[name], runs[first]) > 1)]
    return min(lead(runs[DRAFTED], runs[name]) for name in best)


def _plain_bar(rig: Rig, runs: Runs, peer: str) -> Bar:
    times = lead(runs[PLAIN], runs[peer])
    return Bar("one stream, plain, against llama-server's plain", times, rig.bar("plain"))


def greedy(rig: Rig) -> Iterator[Result]:
    """The headline, and what the same runs show of the memory limit, sub-tasks and overhead."""
    arguments = rig.arguments
    memory, read_rates = ReadRate(arguments.threads, arguments.work_dir), []
    with rig.peers(tuning.finalists(rig) if rig.has_peer else []) as peers:
        names = list(peers)
        counts = dict.fromkeys([PLAIN, *names[1:]], arguments.quick_count)
        engines = [rig.mesh.pair(cache_salt="greedy"), *({n: peers[n].answer} for n in names)]
        prompts = rig.prompts[: arguments.count]
        for runs in take_turns(engines, prompts, arguments.max_tokens, counts):
            read_rates.append(memory.sample())
            require_equal(runs[DRAFTED], runs[PLAIN])
            tables, bars = [speed_table("One stream, greedy", runs, DRAFTED)], []
            if peers:
                measure = "one stream, drafted, against llama-server's best"
                bars.append(Bar(measure, lead_over_best(runs, names), rig.bar("drafted")))
                bars.append(_plain_bar(rig, runs, names[-1]))
            for table, bar in (
                _memory_limit(rig, runs, read_rates),
                _sub_tasks(rig, runs),
                _overhead(runs[DRAFTED], "drafted", 2),
                _overhead(runs[PLAIN], "plain", 0.7),
            ):
                tables.append(table)
                bars.append(bar)
            yield Result(tables, bars, {"runs": runs, "read_bytes_per_s": read_rates})


def plain(rig: Rig) -> Iterator[Result]:
    """The plain pair of `greedy` alone, which needs no search for a drafter."""
    ours = {PLAIN: rig.mesh.setting(cache_salt="greedy", **PAIR[PLAIN])}
    with rig.peers([tuning.best_flash(rig)]) as peers:
        [(name, peer)] = peers.items()
        engines = [ours, {name: peer.answer}]
        for runs in take_turns(engines, rig.quick_prompts, rig.arguments.max_tokens):
            table = speed_table("One stream, plain", runs, PLAIN)
            yield Result([table], [_plain_bar(rig, runs, name)], runs)


def _memory_limit(rig: Rig, runs: Runs, read_rates: list[float]) -> tuple[Table, Bar]:
    pass_bytes = weight_bytes(rig.model)
    rows: list[Row] = []
    for name in (DRAFTED, PLAIN):
        samples = read_rates[: len(runs[name])]
        limit = statistics.harmonic_mean(samples) / pass_bytes
        rows.append(
            {
                "setting": name,
                "read rate, GB/s": f"{min(samples) / 1e9:.1f} to {max(samples) / 1e9:.1f}",
                "limit, tokens/s": limit,
                "times the limit": rate(runs[name]) / limit,
            }
        )
    times, bar = float(rows[0]["times the limit"]), rig.bar("memory limit")
    return (
        Table(f"The memory limit of plain decoding ({pass_bytes / 1e9:.2f} GB a pass)", rows),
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


def _overhead(runs: list[Run], kind: str, bar_ms: float) -> tuple[Table, Bar]:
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
        Table(f"A {kind} round of {whole:.1f} ms", rows, "ms"),
        Bar(f"mesh overhead a {kind} round, ms", sum(parts.values()), bar_ms, at_most=True),
    )


def temperature(rig: Rig) -> Iterator[Result]:
    pair = rig.mesh.pair(temperature=0.8, seed=0, cache_salt="greedy")  # its prompts may be cached
    for runs in take_turns([pair], rig.quick_prompts, rig.arguments.max_tokens):
        require_equal(runs[DRAFTED], runs[PLAIN])
        times, bar = lead(runs[DRAFTED], runs[PLAIN]), rig.bar("temperature")
        yield Result(
            [speed_table("One stream, temperature 0.8", runs, DRAFTED)],
            [Bar("temperature 0.8 against our plain decoding", times, bar)],
            runs,
        )


def quantized(rig: Rig) -> Iterator[Result]:
    with rig.start_mesh("int8", "--quantization", "int8") as mesh:
        mesh.warm_up()
        for runs in take_turns([mesh.pair()], rig.quick_prompts, rig.arguments.max_tokens):
            require_equal(runs[DRAFTED], runs[PLAIN])
            yield Result([speed_table("Quantized, ours in int8", runs, DRAFTED)], raw=runs)


def transformers(rig: Rig) -> Iterator[Result]:
    """On the shortest of the quick prompts, since it can be very slow."""
    import assisted

    name, arguments = "transformers, assisted", rig.arguments
    peer = assisted.setting(rig.model, arguments.draft_model, arguments.threads)
    engines = [{DRAFTED: rig.mesh.setting(cache_salt="transformers")}, {name: peer}]
    prompts = sorted(rig.quick_prompts, key=len)[: arguments.transformers_count]
    for runs in take_turns(engines, prompts, arguments.max_tokens):
        times = lead(runs[DRAFTED], runs[name])
        yield Result(
            [speed_table("Assisted generation", runs, DRAFTED)],
            [Bar("one stream, greedy, against transformers", times, 1.75, 2)],
            runs,
        )

"""The sections that time one stream's decoding."""

import statistics
from collections import Counter, defaultdict
from dataclasses import replace

from benchmarks.peers import tuning
from benchmarks.peers.results import DRAFTED, PLAIN, Table, speed_table
from benchmarks.peers.rig import pair
from benchmarks.shared.read_rate import ReadRate
from benchmarks.shared.servers import totals
from benchmarks.shared.turns import lead, rate, ratio, require_equal, take_turns

_MODEL_PASSES = ("draft", "execute", "local_draft")


def lead_over_best(runs, peers, ours=DRAFTED):
    return min(lead(runs[ours], runs[name]) for name in peers)


def _with_stages(setting, url):
    """Gives a run the gateway's totals: of each stage, of the whole "round", and their "count"."""

    def read():
        sums = totals(url, "draftmesh_stage_seconds_sum", "stage")
        sums["round"] = totals(url, "draftmesh_round_seconds_sum")[""]
        sums["count"] = totals(url, "draftmesh_round_seconds_count")[""]
        return sums

    def answer(prompt, max_tokens):
        before, run, after = read(), setting(prompt, max_tokens), read()
        return replace(run, stage_seconds={name: after[name] - before[name] for name in after})

    return answer


def greedy(rig):
    """The headline, and what the same runs show of the memory limit, sub-tasks and overhead."""
    options, memory, read_rates = rig.options, ReadRate(rig.options.threads), []
    ours = pair(rig.mesh, cache_salt="greedy")
    with rig.peers(tuning.finalists(rig)) as peers:
        engines = [{name: _with_stages(each, rig.mesh.url) for name, each in ours.items()}]
        engines += [{name: peer.answer} for name, peer in peers.items()]
        for runs in take_turns(engines, rig.prompts[: options.count], options.max_tokens):
            read_rates.append(memory.sample())
            require_equal(runs[DRAFTED], runs[PLAIN])
            tables = [speed_table("One stream, greedy", runs, PLAIN)]
            if peers:
                rows = [{"setting": n, "times": lead_over_best(runs, peers, n)} for n in ours]
                tables.append(Table("Ours against the fastest peer", rows))
            tables += [_memory_limit(rig, runs, read_rates), _sub_tasks(rig, runs)]
            yield [*tables, _overhead(runs[DRAFTED], "drafted"), _overhead(runs[PLAIN], "plain")]


def _memory_limit(rig, runs, read_rates):
    pass_bytes, rows = rig.pass_bytes, []
    for name in (DRAFTED, PLAIN):
        samples = read_rates[: len(runs[name])]
        limit = statistics.harmonic_mean(samples) / pass_bytes
        row = {"setting": name, "GB/s": f"{min(samples) / 1e9:.1f} to {max(samples) / 1e9:.1f}"}
        rows.append(row | {"limit, tokens/s": limit, "times the limit": rate(runs[name]) / limit})
    return Table(f"The memory limit of plain decoding ({pass_bytes / 1e9:.2f} GB a pass)", rows)


def _sub_tasks(rig, runs):
    drafted, plain = defaultdict(list), defaultdict(list)
    for prompt, one, other in zip(rig.conversations, runs[DRAFTED], runs[PLAIN], strict=False):
        drafted[prompt.category or "(none)"].append(one)
        plain[prompt.category or "(none)"].append(other)
    rows = [
        {
            "sub-task": name,
            "prompts": len(plain[name]),
            "drafted tokens/s": rate(drafted[name]),
            "times plain": lead(drafted[name], plain[name]),
        }
        for name in sorted(plain)
    ]
    return Table("By sub-task", rows, "times plain")


def _overhead(runs, kind):
    sums = Counter()
    for run in runs:
        sums.update(run.stage_seconds)
    rounds = sums.pop("count")
    ms = {stage: ratio(1000 * seconds, rounds) for stage, seconds in sums.items()}
    whole = ms.pop("round")
    ms["in no stage"] = whole - sum(ms.values())
    overhead = sum(each for stage, each in ms.items() if stage not in _MODEL_PASSES)
    rows = [{"stage": stage, "ms": each} for stage, each in ms.items()]
    return Table(f"A {kind} round of {whole:.1f} ms, with {overhead:.2f} of overhead", rows, "ms")


def plain(rig):
    """The plain settings of `greedy` alone, which needs no search for a drafter."""
    with rig.peers(tuning.best_plain(rig)) as peers:
        engines = [{PLAIN: pair(rig.mesh, cache_salt="greedy")[PLAIN]}]
        engines += [{name: peer.answer} for name, peer in peers.items()]
        for runs in take_turns(engines, rig.quick_prompts, rig.options.max_tokens):
            yield [speed_table("One stream, plain", runs, PLAIN)]


def _against_plain(title, rig, mesh, **fields):
    for runs in take_turns([pair(mesh, **fields)], rig.quick_prompts, rig.options.max_tokens):
        require_equal(*runs.values())
        yield [speed_table(title, runs, PLAIN)]


def temperature(rig):
    # A tenant of its own, or the lookups would draft from `greedy`'s answers to the same prompts.
    fields = {"temperature": 0.8, "seed": 0, "cache_salt": "temperature"}
    return _against_plain("One stream, temperature 0.8", rig, rig.mesh, **fields)


def quantized(rig):
    with rig.start_mesh("int8", "--quantization", "int8") as mesh:
        mesh.warm_up()
        yield from _against_plain("Quantized, ours in int8", rig, mesh)


def transformers(rig):
    """On the shortest of the quick prompts, since it can be very slow."""
    from benchmarks.peers import assisted

    name, options = "transformers, assisted", rig.options
    peer = assisted.setting(rig.model, options.draft_model, options.threads)
    engines = [{DRAFTED: pair(rig.mesh, cache_salt="transformers")[DRAFTED]}, {name: peer}]
    prompts = sorted(rig.quick_prompts, key=len)[: options.transformers_count]
    for runs in take_turns(engines, prompts, options.max_tokens):
        yield [speed_table("Assisted generation", runs, name)]

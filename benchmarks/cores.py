"""Estimates how one stream's pass scales with threads, before the memory limit. The pass is divided
as for that many threads, and one thread runs and times each task."""

import heapq
import statistics

from benchmarks.shared.arguments import MODEL
from benchmarks.shared.passes import Passes
from benchmarks.shared.tables import show
from draftmesh_kernels import _cpu

TURNS = 5


def add_arguments(parser):
    parser.add("--model", MODEL, "any checkpoint, or a GGUF file")
    parser.add("--threads", [8, 32, 64])
    parser.add("--rows", [1, 4, 256], "of a pass; above 32, a prompt's")
    parser.add("--context", 400, "tokens before it")
    parser.add("--barrier-us", 2.0, "the assumed cost of starting and ending a job")


def finish_ns(tasks, threads):
    """Each task goes to the thread that is free first."""
    free = [0] * threads
    for task in tasks:
        heapq.heapreplace(free, free[0] + task)
    return max(free)


def estimate(passes, rows, threads, barrier_ns):
    _cpu.set_threads(threads, [])
    turns = []
    for _ in range(1 + TURNS if rows <= 32 else 2):
        _cpu.start_timing_tasks()
        passes.verify(range(rows)) if rows <= 32 else passes.prefill(range(rows), passes.context)
        turns.append(_cpu.stop_timing_tasks())
    # The least of the turns, or one interrupted task would hold up a whole job.
    same_jobs = list(zip(*turns[-TURNS:], strict=True))
    alone = sum(min(ns for ns, _ in job) for job in same_jobs)
    jobs = [[*map(min, zip(*(tasks for _, tasks in job), strict=True))] for job in same_jobs]
    shared = [tasks for tasks in jobs if len(tasks) > 1]
    alone += sum(tasks[0] for tasks in jobs if len(tasks) == 1)
    one = alone + sum(map(sum, shared))
    many = alone + sum(finish_ns(tasks, threads) + barrier_ns for tasks in shared)
    return {
        "rows, threads": f"{rows}, {threads}",
        "on one thread, ms": one / 1e6,
        "not shared, ms": alone / 1e6,
        "barriers": len(shared),
        "median tasks": int(statistics.median(map(len, shared))),
        "estimated ms": many / 1e6,
        "times one thread": one / many,
    }


def run(options):
    passes = Passes(options.model, options.context + max(options.rows))
    passes.context = options.context
    rows = (
        estimate(passes, rows, threads, 1e3 * options.barrier_us)
        for rows in options.rows
        for threads in options.threads
    )
    show(f"An estimate, after {options.context} tokens", rows)

"""This checkout beside another installation of draftmesh, such as the last release's. Both serve
the same model with the same flags, take turns on each prompt, and must give the same tokens."""

import shlex
import shutil
from contextlib import ExitStack
from pathlib import Path

from benchmarks.shared.arguments import MODEL
from benchmarks.shared.servers import DRAFTMESH, mesh_process, tokenized
from benchmarks.shared.tables import show
from benchmarks.shared.turns import (
    alternating,
    asking,
    first_seconds,
    rate,
    ratio,
    require_equal,
    tokens_per_step,
)
from draftmesh import DraftmeshError
from draftmesh.tools.bench.prompts import read_prompts

MEASURES = {"tokens a step": tokens_per_step, "tokens/s": rate, "first token, s": first_seconds}


def add_arguments(parser):
    parser.add_argument("program", help="the other installation's `draftmesh`")
    parser.add_prompts(12)
    parser.add("--model", MODEL)
    parser.add("--flags", help='of `serve`, for both: --flags="--drafter self --threads 2"')
    parser.add("--max-tokens", 96)
    parser.add("--temperature", 0.0)
    parser.add("--work-dir", Path("build/versus"), "for the servers' logs")


def run(options):
    if not shutil.which(options.program):
        raise DraftmeshError(f"{options.program} is not a program; give another `draftmesh`")
    conversations = read_prompts(options.prompts)[: options.count]
    serve, settings = ["serve", options.model, *shlex.split(options.flags or "")], {}
    with ExitStack() as stack:
        for name, program in {"this": DRAFTMESH, "other": [options.program]}.items():
            log = options.work_dir / f"{name}.log"
            mesh = stack.enter_context(mesh_process([*program, *serve], log))
            mesh.warm_up()
            settings[name] = asking(mesh.client, temperature=options.temperature, seed=0)
        runs = alternating(settings, tokenized(mesh.client, conversations), options.max_tokens)
    rows = []
    for name, measure in MEASURES.items():
        this, other = map(measure, runs.values())
        times = f"{ratio(this, other):.3f}"
        rows.append({"measure": name, "this": this, "other": other, "this / other": times})
    show(f"{options.model} {options.flags or 'with no flags'}, {len(conversations)} prompts", rows)
    print()
    for name, its in runs.items():  # the default drafters depend on the memory that is free
        sources = sorted({source for run in its for source in run.drafted_by_source})
        print(f"{name} drafted with: {', '.join(sources) or 'nothing'}")
    require_equal(*runs.values())
    print("All tokens are equal.")

"""What drafting ahead and overlapped rounds gain when the drafter has a device of its own. The
services are real. Both models are toys that sleep, so that neither takes the other's cores."""

import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.shared.servers import DRAFTMESH, mesh_process, running
from benchmarks.shared.tables import show, speed_rows
from benchmarks.shared.turns import alternating, asking, require_equal, stage_ms, together
from draftmesh import serve_drafter
from support.checkpoints import write_checkpoint, write_draft

STREAMS, TOKENS, DRAFTED = 16, 120, 3
DRAFT_MS = 4  # a sequence
PASSES = {"Bound by arithmetic": (2, 1.0), "Bound by memory": (60, 0.1)}  # ms a pass, and a row
ALWAYS = 7  # the token that a bias forces, so that every draft is right
# For one stream: the target's pass and the draft model's, as above.
PAIRS = {"As on GPUs": ((30, 0.05), (4, 0.02)), "As on CPUs": ((45, 1.5), (5, 0.5))}
BUDGETS = {"chains of 4": {"draft_tokens": 4}, "automatic trees": {}}
PROMPTS, NOISE = 4, 0.005  # which leaves the draft model about as good as a real one
SLEEPY_DRAFTMESH = """
import time
from draftmesh.model.decoder import Decoder
from draftmesh.tools.cli.main import main

def sleepy(model, tokens, *rest, forward=Decoder.forward, **more):
    time.sleep(({} + {} * len(tokens)) / 1000)
    return forward(model, tokens, *rest, **more)

Decoder.forward = sleepy
main()
"""


def add_arguments(parser):
    parser.add("--streams", [1, STREAMS], choices=[1, STREAMS])


def sleepy(costs, *arguments):
    return [sys.executable, "-c", SLEEPY_DRAFTMESH.format(*costs), *arguments, "--threads=1"]


@contextmanager
def started(model, costs, flags, drafter):
    """Gives the gateway's client. `drafter` is a server's address, or a command to start one."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        at = {name: f"unix:{folder}/{name}" for name in ("kvcache", "verifier", "drafter")}
        cache = f"--kvcache-address={at['kvcache']}"
        commands = {
            "kvcache": [*DRAFTMESH, "kvcache", "--pool=target=8MiB", "--pool=draft=8MiB"],
            "verifier": sleepy(costs, "verifier", model, cache, *flags),
        }
        if isinstance(drafter, list):
            commands["drafter"], drafter = [*drafter, cache], at["drafter"]
        for name, command in commands.items():
            stack.enter_context(
                running([*command, f"--listen={at[name]}"], Path(folder, f"{name}.log"))
            )
        workers = [f"--verifier-address={at['verifier']}", f"--drafter-address={drafter}"]
        gateway = mesh_process(
            [*DRAFTMESH, "gateway", model, *workers], Path(folder, "gateway.log")
        )
        yield stack.enter_context(gateway).client


def mixed(client, **fields):
    """A setting whose prompt is a number. The odd ones are sampled."""
    ask = asking(client, ignore_eos=True, **fields)
    return lambda n, max_tokens: ask([3 + n], max_tokens, temperature=0.8 * (n % 2), seed=n)


def one_stream(model, draft):
    spec = f"--drafter=model:{draft}"
    for name, (target_costs, draft_costs) in PAIRS.items():
        drafter = sleepy(draft_costs, "drafter", model, spec)
        with (
            started(model, target_costs, [spec], drafter) as in_turn,
            started(model, target_costs, [spec], [*drafter, "--draft-ahead"]) as ahead,
        ):
            for budget, fields in BUDGETS.items():
                settings = {"in turn": mixed(in_turn, **fields), "ahead": mixed(ahead, **fields)}
                alternating(settings, [0], 24)  # warms up
                runs = alternating(settings, range(1, 1 + PROMPTS), 60)
                require_equal(*runs.values())
                rows = speed_rows(runs, "in turn")
                for row in rows:
                    row["wait a step, ms"] = stage_ms(runs[row["setting"]], "draft_wait")
                show(f"{name}, {budget}", rows)


def propose(tokens, count):
    time.sleep(DRAFT_MS / 1000)
    return [ALWAYS] * count


def many_streams(model, drafter):
    threading.Thread(target=serve_drafter, args=(propose, drafter), daemon=True).start()
    fixed = [f"--draft-tokens={DRAFTED}", "--draft-timeout=none", "--drafter=ngram"]
    for name, costs in PASSES.items():
        runs = {}
        for setting, flags in {"in turn": [], "overlapped": ["--overlap-rounds"]}.items():
            with started(model, costs, fixed + flags, drafter) as client:
                ask = together(asking(client, logit_bias={ALWAYS: 100}))
                runs[setting] = [ask([[3 + n] for n in range(STREAMS)], TOKENS)]
        show(name, speed_rows(runs, "in turn"))


def run(options):
    with tempfile.TemporaryDirectory() as folder:
        model = write_checkpoint(Path(folder, "target"))
        if 1 in options.streams:
            one_stream(model, write_draft(model, Path(folder, "draft"), noise=NOISE))
        if STREAMS in options.streams:
            many_streams(model, f"unix:{folder}/drafter")

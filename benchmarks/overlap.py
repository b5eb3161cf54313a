"""What drafting ahead and overlapped rounds gain when the drafter has a device of its own.

The services are real. Both models are toys that sleep, so that neither takes the other's cores.
"""

import argparse
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from draftmesh import Client, serve_drafter
from draftmesh.runtime import host
from draftmesh.runtime.transport.health import is_serving
from draftmesh.runtime.transport.network import Network
from draftmesh.tools.bench.measure import measure, summarize

STREAMS, TOKENS, DRAFTED = 16, 120, 3
DRAFT_MS = 4  # a sequence
PASSES = {"bound by arithmetic": (2, 1.0), "bound by memory": (60, 0.1)}  # ms a pass, and a row
ALWAYS = 7  # the token that a bias forces, so that every draft is right
# For one stream: the target's pass and the draft model's, as above.
PAIRS = {
    "two GPUs": ((30, 0.05), (4, 0.02)),
    "two CPUs": ((45, 1.5), (5, 0.5)),
}
BUDGETS = {"chains of 4": {"draft_tokens": 4}, "automatic trees": {}}
PROMPTS, NOISE = 4, 0.005  # which leaves the draft model about as good as a real one


def run_sleepy_service(pass_ms, row_ms):
    from draftmesh.model.decoder import Decoder
    from draftmesh.tools.cli.main import main

    forward = Decoder.forward

    def sleepy(model, tokens, *rest):
        time.sleep((pass_ms + row_ms * len(tokens)) / 1000)
        return forward(model, tokens, *rest)

    Decoder.forward = sleepy
    main()


def sleepy(costs, *arguments):
    return [__file__, "service", *map(str, costs), *arguments, "--threads=1"]


@contextmanager
def started(model, costs, flags, drafter):
    """Gives the gateway's address. `drafter` is a server's address, or a command to start one."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        cache, verifier = f"unix:{folder}/kvcache", f"unix:{folder}/verifier"
        with host.listen("127.0.0.1", 0, "--port") as probe:
            port = probe.getsockname()[1]
        pools = ["--pool=target=8MiB", "--pool=draft=8MiB"]
        commands = [
            ["-m", "draftmesh", "kvcache", f"--listen={cache}", *pools],
            sleepy(costs, "verifier", model, f"--listen={verifier}", *flags),
        ]
        if isinstance(drafter, list):
            commands.append([*drafter, f"--listen=unix:{folder}/drafter"])
            drafter = f"unix:{folder}/drafter"
        for worker in commands[1:]:
            worker.append(f"--kvcache-address={cache}")
        workers = [f"--verifier-address={verifier}", f"--drafter-address={drafter}"]
        ports = [f"--port={port}", "--http-port=0"]
        commands.append(["-m", "draftmesh", "gateway", model, *ports, *workers])
        for command in commands:
            process = stack.enter_context(subprocess.Popen([sys.executable, *command]))
            stack.callback(process.terminate)
        yield f"127.0.0.1:{port}"


def connect(address):
    with Network().channel(address) as channel:
        while not is_serving(channel):
            time.sleep(0.1)
    return Client(address)


def one_stream(model, draft):
    """The draft model is a disturbed copy of the target."""
    spec = f"--drafter=model:{draft}"
    for name, (target_costs, draft_costs) in PAIRS.items():
        with ExitStack() as stack:
            drafter = sleepy(draft_costs, "drafter", model, spec)
            addresses = [
                stack.enter_context(started(model, target_costs, [spec], drafter + flags))
                for flags in ([], ["--draft-ahead"])
            ]
            clients = [stack.enter_context(connect(address)) for address in addresses]
            for budget, fields in BUDGETS.items():
                take_turns(f"{name}, {budget}", clients, fields)


def take_turns(name, clients, fields):
    runs = [[] for _ in clients]
    for n in range(1 + PROMPTS):  # the first warms up; every other one is sampled
        request = {"temperature": 0.8 * (n % 2), "seed": n, "ignore_eos": True, **fields}
        for client, its in zip(clients, runs, strict=True):
            its.append(measure(client, [3 + n], max_tokens=60 if n else 24, **request))
        assert runs[0][-1].token_ids == runs[1][-1].token_ids
    in_turn, ahead = (summarize(its[1:]) for its in runs)
    for setting, summary in (("in turn", in_turn), ("ahead", ahead)):
        print(
            f"{name}, {setting}: {summary['decode_tokens_per_s']:.1f} tokens/s, "
            f"{summary['tokens_per_step']:.2f} tokens a step, "
            f"{summary['draft_wait_ms_per_step']:.1f} ms waited a step"
        )
    times = ahead["decode_tokens_per_s"] / in_turn["decode_tokens_per_s"]
    print(f"{name}: {times:.2f}", flush=True)


def propose(tokens, count):
    time.sleep(DRAFT_MS / 1000)
    return [ALWAYS] * count


def tokens_per_second(model, drafter, costs, *flags):
    fixed = [f"--draft-tokens={DRAFTED}", "--draft-timeout=none", "--drafter=ngram", *flags]
    request = {"max_tokens": TOKENS, "temperature": 0, "logit_bias": {ALWAYS: 100}}
    with (
        started(model, costs, fixed, drafter) as address,
        connect(address) as client,
        ThreadPoolExecutor(STREAMS) as threads,
    ):
        runs = list(threads.map(lambda n: measure(client, [3 + n], **request), range(STREAMS)))
    return summarize(runs)["total_tokens_per_s"]


def many_streams(model, drafter):
    threading.Thread(target=serve_drafter, args=(propose, drafter), daemon=True).start()
    for name, costs in PASSES.items():
        in_turn, overlapped = (
            tokens_per_second(model, drafter, costs, *flags) for flags in ([], ["--overlap-rounds"])
        )
        print(
            f"{name}: {in_turn:.0f} tokens/s in turn, "
            f"{overlapped:.0f} overlapped: {overlapped / in_turn:.2f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, choices=[1, STREAMS], help="default: both")
    streams = parser.parse_args().streams
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from support.checkpoints import write_checkpoint, write_draft

    with tempfile.TemporaryDirectory() as folder:
        model = str(write_checkpoint(Path(folder, "target")))
        if streams != STREAMS:
            one_stream(model, write_draft(model, Path(folder, "draft"), noise=NOISE))
        if streams != 1:
            many_streams(model, f"unix:{folder}/drafter")


if __name__ == "__main__":
    if sys.argv[1:2] == ["service"]:
        _, *costs = (sys.argv.pop(1) for _ in range(3))
        run_sleepy_service(*map(float, costs))
    main()

"""What overlapped rounds gain when the drafter has a device of its own.

The services are real. Both models are toys that sleep, so that neither takes the other's cores.
"""

import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from draftmesh import Client, serve_drafter
from draftmesh.runtime import host
from draftmesh.runtime.rpc.health import is_serving
from draftmesh.runtime.rpc.network import Network
from draftmesh.tools.bench.measure import measure, summarize

STREAMS, TOKENS, DRAFTED = 16, 120, 3
DRAFT_MS = 4  # a sequence
PASSES = {"bound by arithmetic": (2, 1.0), "bound by memory": (60, 0.1)}  # ms a pass, and a row
ALWAYS = 7  # the token that a bias forces, so that every draft is right


def run_sleepy_verifier(pass_ms, row_ms):
    from draftmesh.tools.cli.main import main
    from verifier_svc.target import Target

    forward = Target.forward

    def sleepy(target, tokens, spans):
        time.sleep((pass_ms + row_ms * len(tokens)) / 1000)
        return forward(target, tokens, spans)

    Target.forward = sleepy
    main()


def propose(tokens, count):
    time.sleep(DRAFT_MS / 1000)
    return [ALWAYS] * count


def tokens_per_second(model, drafter, costs, *flags):
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        cache, verifier = f"unix:{folder}/kvcache", f"unix:{folder}/verifier"
        with host.listen("127.0.0.1", 0, "--port") as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        fixed = [f"--draft-tokens={DRAFTED}", "--draft-timeout=none", "--threads=1", *flags]
        workers = [f"--verifier-address={verifier}", f"--drafter-address={drafter}"]
        for command in (
            ["-m", "draftmesh", "kvcache", f"--listen={cache}", "--pool=target=8MiB"],
            [
                __file__,
                *map(str, costs),
                "verifier",
                model,
                f"--listen={verifier}",
                f"--kvcache-address={cache}",
                *fixed,
            ],
            [
                "-m",
                "draftmesh",
                "gateway",
                model,
                f"--port={address.split(':')[1]}",
                "--http-port=0",
                *workers,
            ],
        ):
            process = stack.enter_context(subprocess.Popen([sys.executable, *command]))
            stack.callback(process.terminate)
        with Network().channel(address) as channel:
            while not is_serving(channel):
                time.sleep(0.1)
        with Client(address) as client, ThreadPoolExecutor(STREAMS) as threads:
            request = {"max_tokens": TOKENS, "temperature": 0, "logit_bias": {ALWAYS: 100}}
            runs = list(threads.map(lambda n: measure(client, [3 + n], **request), range(STREAMS)))
        return summarize(runs)["total_tokens_per_s"]


def main():
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from support.checkpoints import write_checkpoint

    with tempfile.TemporaryDirectory() as folder:
        model, drafter = str(write_checkpoint(Path(folder))), f"unix:{folder}/drafter"
        threading.Thread(target=serve_drafter, args=(propose, drafter), daemon=True).start()
        for name, costs in PASSES.items():
            in_turn, overlapped = (
                tokens_per_second(model, drafter, costs, *flags)
                for flags in ([], ["--overlap-rounds"])
            )
            print(
                f"{name}: {in_turn:.0f} tokens/s in turn, "
                f"{overlapped:.0f} overlapped: {overlapped / in_turn:.2f}"
            )


if __name__ == "__main__":
    if sys.argv[1:]:
        run_sleepy_verifier(float(sys.argv.pop(1)), float(sys.argv.pop(1)))
    main()

"""The README's command prints the README's digest, on any processor."""

from support.checkpoints import SMOL
from support.commands import run

COMMAND = ["generate", "--model", SMOL, "--device", "cpu", "--seed", "1", "--max-tokens", "64"]
COMMAND += ["--digest", "Tell me a story."]
DIGEST = "9ee2cf948214f89a1777a8bc437004d3"


def test_smollm2_gives_the_recorded_digest():
    result = run(*COMMAND)
    assert (result.returncode, result.stdout) == (0, f"{DIGEST}\n"), result.stderr

from draftmesh.tools.cli.main import parse
from draftmesh.tools.training import main

STEPS = 30


def arguments(model, prompts, out, *flags):
    common = ["--max-tokens=40", f"--steps={STEPS}", "--threads=1"]
    return ["train-head", str(model), f"--prompts={prompts}", f"--out={out}", *common, *flags]


def train_head(model, prompts, out, *flags):
    """In this process."""
    main.run(parse(arguments(model, prompts, out, *flags))[1])
    return out

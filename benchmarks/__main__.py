import argparse
import importlib
import pkgutil

import benchmarks
from benchmarks.shared.arguments import Parser
from benchmarks.shared.machine import machine
from draftmesh.errors import DraftmeshError
from draftmesh.runtime import process

# gpu_check.py is a script of its own, because it must start where draftmesh is not built yet.
_OTHER_MODULES = {"__main__", "shared", "gpu_check"}
NAMES = sorted({each.name for each in pkgutil.iter_modules(benchmarks.__path__)} - _OTHER_MODULES)


def parse(argv=None):
    """Imports only the benchmark that is named, and gives it with its options."""
    first = argparse.ArgumentParser("python -m benchmarks", description=benchmarks.__doc__)
    first.add_argument("name", choices=NAMES)
    first.add_argument("arguments", nargs=argparse.REMAINDER, help="see NAME --help")
    chosen = first.parse_args(argv)
    benchmark = importlib.import_module(f"benchmarks.{chosen.name}")
    parser = Parser(f"{first.prog} {chosen.name}", description=benchmark.__doc__)
    benchmark.add_arguments(parser)
    return benchmark, parser.parse_args(chosen.arguments)


if __name__ == "__main__":
    process.exit_on_signals()
    benchmark, options = parse()
    print("; ".join(f"{name}: {value}" for name, value in machine().items()), flush=True)
    try:
        benchmark.run(options)
    except DraftmeshError as error:
        process.abort(error)

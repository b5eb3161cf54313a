import gc
import importlib
import os
import pkgutil
import sys
from dataclasses import dataclass
from importlib.metadata import version
from types import ModuleType
from typing import NoReturn, cast

import grpc

from draftmesh.config import options, sources, variables
from draftmesh.config.flags import flags_of
from draftmesh.errors import AlreadyReported, DraftmeshError
from draftmesh.runtime import process
from draftmesh.runtime.telemetry import export, logs
from draftmesh.runtime.transport.network import Network
from draftmesh.tools.cli.arguments import Parser, collect

_FLAGS, _CLI = "draftmesh.config.options", "draftmesh.tools.cli"


@dataclass(frozen=True)
class _Command:
    """Its parts are given by name, so that a process imports only its own command's."""

    help: str
    module: str  # has `run(options)`
    options_name: str

    @property
    def options(self) -> type[options.LogFlags]:
        return cast(type[options.LogFlags], pkgutil.resolve_name(self.options_name))


_COMMANDS = {
    "serve": _Command("run the whole mesh on this host", f"{_CLI}.serve", f"{_FLAGS}:ServeOptions"),
    "inspect": _Command(
        "say whether a model can be served, and what it needs",
        f"{_CLI}.inspect",
        f"{_CLI}.inspect:InspectOptions",
    ),
    "generate": _Command(
        "stream one answer", f"{_CLI}.generate", f"{_CLI}.generate:GenerateOptions"
    ),
    "chat": _Command("talk to a model", f"{_CLI}.chat", f"{_CLI}.chat:ChatOptions"),
    "bench": _Command("measure a running mesh", f"{_CLI}.bench", f"{_CLI}.bench:BenchOptions"),
    "run-batch": _Command(
        "answer a file in OpenAI's batch format",
        f"{_CLI}.run_batch",
        f"{_CLI}.run_batch:BatchOptions",
    ),
    "verify": _Command(
        "check that a mesh gives the answers in a log",
        f"{_CLI}.verify",
        f"{_CLI}.verify:VerifyOptions",
    ),
    "train-head": _Command(
        "distil a draft head from a model",
        "draftmesh.tools.training.main",
        "draftmesh.tools.training.options:TrainOptions",
    ),
    "gateway": _Command("run a gateway", "gateway.main", f"{_FLAGS}:GatewayOptions"),
    "drafter": _Command("run a drafter", "drafter_svc.main", f"{_FLAGS}:DrafterOptions"),
    "verifier": _Command("run a verifier", "verifier_svc.main", f"{_FLAGS}:VerifierOptions"),
    "kvcache": _Command("run a KV-cache service", "kvcache_svc.main", f"{_FLAGS}:KVCacheOptions"),
}


def _command_name(arguments: list[str]) -> str:
    if not arguments or arguments[0] not in _COMMANDS:  # so this prints help, or is an error
        parser = Parser("draftmesh", description="LLM serving with exact speculative decoding.")
        parser.add_argument("--version", action="version", version=version("draftmesh"))
        commands = parser.add_subparsers(required=True, metavar="COMMAND")
        for name, command in _COMMANDS.items():
            commands.add_parser(name, help=command.help)
        parser.parse_args(arguments[:1])
    return arguments[0]


def parse(arguments: list[str]) -> tuple[str, options.LogFlags]:
    name = _command_name(arguments)
    kind = _COMMANDS[name].options
    if inherited := sources.handed_over(kind):
        return name, inherited
    given = collect(name, _COMMANDS[name].help, flags_of(kind), arguments[1:])
    refuse_misspelt_variables(name)
    return name, sources.read_options(kind, given)


def refuse_misspelt_variables(command: str) -> None:
    """One environment may serve several commands, so another's variable is no mistake."""
    variables.refuse_misspelt(_COMMANDS[name].options for name in (command, *_COMMANDS))


def _import(name: str) -> ModuleType:
    with process.importing():
        return importlib.import_module(_COMMANDS[name].module)


def _run() -> None:
    if sys.argv[1:] == ["verifier"] and sources.awaits_hand_over():
        _import("verifier")  # `serve` starts one before it knows its options
    name, settings = parse(sys.argv[1:])
    logs.start(name, settings.log_level, settings.log_format)
    if settings.log_level != "debug":  # gRPC's core logs the errors that it also raises
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if isinstance(settings, options.ServiceOptions):
        if settings.run_dir:
            process.exit_with_supervisor(settings.run_dir)
        Network(settings.mesh_tls_dir)  # refuses bad files before a model is loaded
        export.start(name)
    elif name != "serve":
        process.fail_on_signals()
    _import(name).run(settings)


def _run_and_report() -> None:
    try:
        _run()
    except DraftmeshError as error:
        process.abort(error)
    except grpc.RpcError as error:
        hint = "; is the mesh running?" if error.code() == grpc.StatusCode.UNAVAILABLE else ""
        process.abort(f"{error.details()}{hint}")
    except AlreadyReported:
        process.finish(process.REPORTED)
    except BrokenPipeError:  # as under `| head`
        pass


def main() -> NoReturn:
    gc.set_threshold(50_000)  # by default, collections are a quarter of a worker's start
    process.run(_run_and_report)

import argparse
import gc
import importlib
import os
import pkgutil
import sys
from dataclasses import dataclass
from importlib.metadata import version
from typing import NoReturn, cast

import grpc

from draftmesh.config import flags, options
from draftmesh.errors import AlreadyReported, DraftmeshError
from draftmesh.runtime import process
from draftmesh.runtime.telemetry import export, logs
from draftmesh.runtime.transport.network import Network
from draftmesh.tools.cli import config, from_vllm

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


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise DraftmeshError(f"{message}; see `{self.prog} --help`")


def long_flags(command: str) -> list[str]:
    """Every spelling that it takes, without the dashes."""
    return sorted(
        name[2:] for name in flags.spellings(_COMMANDS[command].options) if name[1] == "-"
    )


def _make_parser(arguments: list[str]) -> _Parser:
    parser = _Parser(prog="draftmesh", description="LLM serving with exact speculative decoding.")
    parser.add_argument("--version", action="version", version=version("draftmesh"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        subparser = commands.add_parser(
            name,
            help=command.help,
            description=command.help,
            epilog=f"Each flag can also be set as {flags.ENV_PREFIX}<FLAG> in the environment.",
            allow_abbrev=False,
        )
        subparser.add_argument("--config", metavar="FILE", help="further flags, in YAML")
        if name in arguments:
            flags.add_flags(subparser, command.options)
    return parser


def _collect(parser: _Parser, arguments: list[str]) -> argparse.Namespace:
    if arguments and (command := arguments[0]) in _COMMANDS:
        arguments = [command, *from_vllm.translate(arguments[1:], _COMMANDS[command].options)]
    return parser.parse_args(arguments)


def parse(arguments: list[str]) -> tuple[str, options.LogFlags]:
    """Each option from its flag, else from --config, else from the environment."""
    parser = _make_parser(arguments)
    parsed = _collect(parser, arguments)
    command = parsed.command
    if path := parsed.config or os.environ.get(flags.ENV_PREFIX + "CONFIG"):
        in_file = config.as_flags(config.read_config(path))
        try:
            defaults = _collect(parser, [command, *in_file])
        except DraftmeshError as error:
            raise DraftmeshError(f"{path}: {error}") from None
        for name, value in vars(defaults).items():
            if getattr(parsed, name) is None:
                setattr(parsed, name, value)
    return command, flags.read_options(_COMMANDS[command].options, parsed)


def _run() -> None:
    name, settings = parse(sys.argv[1:])
    logs.start(name, settings.log_level, settings.log_format)
    if settings.log_level != "debug":  # gRPC's core logs the errors that it also raises
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if isinstance(settings, options.ServiceOptions):
        if settings.run_dir:
            process.exit_with_supervisor(settings.run_dir)
        Network(settings.mesh_tls_dir)  # refuses bad files before a model is loaded
        export.start(name)
    with process.importing():
        module = importlib.import_module(_COMMANDS[name].module)
    module.run(settings)


def main() -> NoReturn:
    gc.set_threshold(50_000)  # by default, collections are a quarter of a worker's start
    process.exit_on_signals()
    try:
        _run()
        process.finish(0)
    except DraftmeshError as error:
        process.abort(error)
    except grpc.RpcError as error:
        hint = "; is the mesh running?" if error.code() == grpc.StatusCode.UNAVAILABLE else ""
        process.abort(f"{error.details()}{hint}")
    except AlreadyReported:
        pass
    except BrokenPipeError:  # as under `| head`
        process.finish(0)
    except SystemExit as stop:
        process.finish(int(stop.code or 0))
    process.finish(process.REPORTED)

"""Collects a command's arguments as text, which `config.sources` then parses."""

import argparse
import re
from collections.abc import Mapping
from typing import NoReturn

from draftmesh.config import from_vllm
from draftmesh.config.flags import REQUIRED, Flag, dashed
from draftmesh.config.unknown_flags import llama_cpp_remedy, unrecognized
from draftmesh.config.variables import ENV_PREFIX
from draftmesh.errors import DraftmeshError
from draftmesh.tools.cli.help_groups import HEADINGS

_STRAY_WORD = "put the flags last, and give each key with a flag of its own"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise DraftmeshError(f"{message}; see `{self.prog} --help`")


def collect(
    command: str, description: str, flags: Mapping[str, Flag], arguments: list[str]
) -> dict[str, object]:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    words = [from_vllm.respelled(word) for word in arguments[:end]]
    positional = (f"{flag.label} " for flag in flags.values() if flag.positional)
    parser = Parser(
        f"draftmesh {command}",
        usage=f"%(prog)s {''.join(positional)}[flags]",
        description=description,
        epilog=f"Each flag can also be set as {ENV_PREFIX}<FLAG> in the environment.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    _add_ours(parser, flags, words)
    _add_vllms(parser, flags)
    for name in (word.partition("=")[0] for word in words):
        # argparse would read -hf as -h, and take the values of the others for models.
        if re.fullmatch(r"-h[\w-]+", name) or llama_cpp_remedy(name, flags):
            parser.error(unrecognized([name], flags))
    given, unknown = parser.parse_known_args(words + arguments[end:])
    # A stray word may be a further key.
    if any(name in given for name, flag in flags.items() if flag.secret):
        unknown = [word if word.startswith("--") else "..." for word in unknown]
    if unknown:
        remedy = "; " + _STRAY_WORD if "..." in unknown else ""
        parser.error(unrecognized(unknown, [*flags, "config", "help"]) + remedy)
    return vars(given)


def _has_its_positional(flags: Mapping[str, Flag], words: list[str]) -> bool:
    """A flag can take several words only if MODEL or PROMPT cannot be one of them."""
    positional = next((name for name, flag in flags.items() if flag.positional), None)
    named = positional == "model" and any(re.match("--model(=|$)", word) for word in words)
    return not positional or named or (bool(words) and not words[0].startswith("-"))


def _takes_models(flags: Mapping[str, Flag], words: list[str]) -> bool:
    """Not after a flag that may have several words: a further key must not be taken for a model."""
    lists = tuple(map(dashed, from_vllm.SEVERAL_WORDS))
    unclear = any(word.partition("=")[0] in lists for word in words) and words[0].startswith("-")
    return "served_model_name" in flags and flags["model"].positional and not unclear


def _add_ours(parser: Parser, flags: Mapping[str, Flag], words: list[str]) -> None:
    """--help leaves out a group that has no flags."""
    groups = {title: parser.add_argument_group(title) for title in dict.fromkeys(HEADINGS.values())}
    groups[HEADINGS["config"]].add_argument(
        "--config", metavar="FILE", help="further flags, in YAML"
    )
    several = _has_its_positional(flags, words)
    for name in dict.fromkeys(name for name in (*HEADINGS, *flags) if name in flags):
        flag, takes_several = flags[name], several and name in from_vllm.SEVERAL_WORDS
        group = groups[HEADINGS[name]] if name in HEADINGS else parser
        _add(group, name, flag, _takes_models(flags, words) if flag.positional else takes_several)


def _add(parser: argparse._ActionsContainer, name: str, flag: Flag, several: bool) -> None:
    help = flag.help + ("; repeatable" if flag.repeatable else "")
    if flag.default and flag.default is not REQUIRED:
        help += f" (default: {flag.default[0] if flag.repeatable else flag.default})"
    if flag.positional:
        help += "; or several" * several
        parser.add_argument(name, nargs="*" if several else "?", metavar=flag.label, help=help)
    elif flag.type is bool:
        parser.add_argument(flag.label, action=argparse.BooleanOptionalAction, help=help)
    else:
        action, nargs = "extend" if flag.repeatable else "store", "+" if several else 1
        metavar = flag.spelling.title or name.rpartition("_")[2].upper()
        parser.add_argument(flag.label, action=action, nargs=nargs, metavar=metavar, help=help)


def _add_vllms(parser: Parser, flags: Mapping[str, Flag]) -> None:
    hidden = argparse.SUPPRESS
    for name in {*from_vllm.NO_EFFECT} - {*flags}:
        parser.add_argument(dashed(name), action=argparse.BooleanOptionalAction, help=hidden)
    for name in {*from_vllm.REMEDIES} - {*flags}:
        parser.add_argument(dashed(name), nargs="?", const=True, help=hidden)
        parser.add_argument(dashed(f"no_{name}"), action="store_true", help=hidden)
    for name in (*from_vllm.NO_LIMIT, "speculative_config"):
        parser.add_argument(dashed(name), help=hidden)
    if "model" in flags and flags["model"].positional:
        parser.add_argument("--model", help=hidden)

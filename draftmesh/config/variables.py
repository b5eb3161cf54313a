"""A flag's variable in the environment, and variables that only look like one."""

import difflib
import os
import re
from collections.abc import Iterable

from draftmesh.config.flags import flags_of
from draftmesh.errors import DraftmeshError

ENV_PREFIX = "DRAFTMESH_"
# Kubernetes sets these for every Service in the namespace, so also for one named draftmesh-...
_SERVICE_LINK = r"\w*_(SERVICE_(HOST|PORT\w*)=|PORT_\d+_\w+=|PORT=(tcp|udp|sctp)://)"
_OTHER_NAMES_OF_KEY = dict.fromkeys(("KEY", "APIKEYFILE", "APITOKEN", "AUTHTOKEN"), "api_key")


def variable_name(flag: str) -> str:
    return ENV_PREFIX + flag.upper()


def variable(flag: str) -> str | None:
    name = variable_name(flag)
    return None if _is_service_link(name) else os.environ.get(name)


def _is_service_link(name: str) -> bool:
    return bool(re.match(_SERVICE_LINK, f"{name}={os.environ.get(name)}"))


def refuse_misspelt(kinds: Iterable[type]) -> None:
    """`kinds` has every command's options, and is read only until every variable is explained."""
    ours = (name for name in os.environ if re.match("(?i)draft_?mesh", name))
    unknown = {name for name in ours if not _is_service_link(name)}
    flags_by_letters = dict(_OTHER_NAMES_OF_KEY)
    for kind in kinds:
        for flag in ("config", *flags_of(kind)):
            unknown.discard(variable_name(flag))
            flags_by_letters[flag.replace("_", "").upper()] = flag
        if not unknown:
            return
    for name in sorted(unknown):
        letters = re.sub("[^A-Z0-9]", "", name.upper()).removeprefix("DRAFTMESH")
        swapped = [each for each in flags_by_letters if sorted(each) == sorted(letters)]
        if near := swapped or difflib.get_close_matches(letters, flags_by_letters, cutoff=0.82):
            meant = variable_name(flags_by_letters[near[0]])
            raise DraftmeshError(f"{name} is not a flag's variable; rename it {meant}, or unset it")

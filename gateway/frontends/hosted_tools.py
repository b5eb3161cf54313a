"""Tools that a provider runs itself. We run none, so they are left out."""

from collections.abc import Sized
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from gateway.errors import invalid
from gateway.frontends.bodies import Body

_SEARCHES = ("web_search", "web_fetch", "file_search")  # their types go on with a version


def _first_search(tools: Any) -> str:
    entries = tools if isinstance(tools, list) else []
    kinds = (str(entry.get("type")) for entry in entries if isinstance(entry, dict))
    return next((kind[:40] for kind in kinds if kind.startswith(_SEARCHES)), "")


class HostedSearch(Body):
    search_tool: Annotated[str, BeforeValidator(_first_search)] = Field("", alias="tools")

    def refuse_lone_search(self, offered: Sized, choice: str) -> None:
        """Such a request is a search, and its client would take the model's words for results."""
        if self.search_tool and not offered and choice != "none":
            raise invalid(
                "tools",
                f"the only tool is {self.search_tool}, and this server cannot search; "
                "offer a search tool that the client runs",
            )

"""A chat template's variables: the server's defaults, and over them what a request sets."""

import json
from typing import Any

from draftmesh.model.checkpoint.chat_template import ChatTemplate, Refused
from draftmesh.v1.gateway_pb2 import GenerateRequest, TokenizeRequest
from gateway.errors import invalid
from gateway.request.tools import json_object

_THINKING_SWITCHES = ("enable_thinking", "thinking")  # templates know it by one name or the other
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def _with_both_switches(variables: dict[str, Any]) -> dict[str, Any]:
    given = [variables[name] for name in _THINKING_SWITCHES if name in variables]
    return (dict.fromkeys(_THINKING_SWITCHES, given[0]) if given else {}) | variables


def _of_effort(effort: str) -> dict[str, Any]:
    return _with_both_switches({"reasoning_effort": effort, "enable_thinking": effort != "none"})


def _takes(template: ChatTemplate, variables: dict[str, Any]) -> bool:
    try:
        template.render([{"role": "user", "content": "Hello."}], variables)
    except Refused:
        return False
    return True


def _efforts(template: ChatTemplate) -> dict[str, dict[str, Any]]:
    """The variables for each effort. Templates refuse some, which then go to the nearest."""
    taken = [effort for effort in _EFFORTS if _takes(template, _of_effort(effort))]
    variables = {}
    for level, effort in enumerate(_EFFORTS):
        thinking = [each for each in reversed(taken) if each != "none"]  # a tie goes up
        nearest = min(thinking, key=lambda each: abs(_EFFORTS.index(each) - level), default=effort)
        variables[effort] = _of_effort(effort)
        if effort not in taken:
            variables[effort]["reasoning_effort"] = nearest
    return variables


class Variables:
    def __init__(self, template: ChatTemplate, defaults: str) -> None:
        """`defaults` is a JSON object, or empty."""
        self._defaults = _with_both_switches(json.loads(defaults or "{}"))
        self._efforts = _efforts(template)

    def of(self, request: GenerateRequest | TokenizeRequest) -> dict[str, Any]:
        given = json_object("chat_template_kwargs", request.chat_template_kwargs)
        if reserved := sorted(given.keys() & {"messages", "tools"}):
            problem = f"{reserved[0]} is a field of the request itself"
            raise invalid("chat_template_kwargs", problem)
        if (effort := request.reasoning_effort) and effort not in _EFFORTS:
            raise invalid("reasoning_effort", f"must be one of {', '.join(_EFFORTS)}")
        variables = self._defaults | self._efforts.get(effort, {}) | _with_both_switches(given)
        if request.continue_final_message:
            if request.add_generation_prompt:
                raise invalid("continue_final_message", "needs add_generation_prompt to be false")
            if request.messages[-1].tool_calls:
                raise invalid("continue_final_message", "the last message must have no tool calls")
        if request.continue_final_message or request.HasField("add_generation_prompt"):
            variables["add_generation_prompt"] = request.add_generation_prompt
        return variables

"""The fields for a chat's template and its reasoning, under other servers' names too."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from gateway.frontends.bodies import Body, Json, Many, Shape, json_text

# Words for an effort that are not levels. Those that give "" leave it to the template.
_EFFORT_WORDS = dict.fromkeys(("off", "disable", "disabled"), "none") | {"default": "", "auto": ""}


class Reasoning(Shape):
    """OpenAI's, with OpenRouter's switches."""

    effort: str = ""
    summary: Annotated[str, Field(max_length=512)] | None = None  # the reasoning is given whole
    enabled: bool | None = None
    exclude: bool = False


def _reasoning(value: Any) -> Any:
    """Ollama's `think` is a switch or an effort."""
    if isinstance(value, bool):
        return {"enabled": value}
    return {"effort": value} if isinstance(value, str) else value


class Thinking(Shape):
    """Anthropic's, which DeepSeek and GLM have too."""

    type: str = "enabled"
    display: str = "summarized"


def _thinking(value: Any) -> Any:
    if isinstance(value, bool):
        value = "enabled" if value else "disabled"
    return {"type": value} if isinstance(value, str) else value


class TemplateFields(Body):
    chat_template_kwargs: Json = {}
    documents: Many[Json | str] = []
    enable_thinking: bool | None = None
    thinking: Annotated[Thinking | None, BeforeValidator(_thinking)] = None
    reasoning_effort: str = ""
    reasoning: Annotated[Reasoning, BeforeValidator(_reasoning)] = Reasoning.model_construct()
    think: Annotated[Reasoning, BeforeValidator(_reasoning)] = Reasoning.model_construct()
    include_reasoning: bool = True

    @property
    def omits_reasoning(self) -> bool:
        return self.reasoning.exclude or not self.include_reasoning

    @property
    def effort(self) -> str:
        effort = (self.reasoning_effort or self.reasoning.effort or self.think.effort).lower()
        return _EFFORT_WORDS.get(effort, effort)

    def template_variables(self, thinks_by_default: bool | None = None) -> str | None:
        """As the native `chat_template_kwargs`. A variable given by name wins over a field."""
        switches = [
            self.enable_thinking,
            None if self.thinking is None else self.thinking.type != "disabled",
            self.reasoning.enabled,
            self.think.enabled,
            None if self.effort else thinks_by_default,
        ]
        variables: Json = {"documents": self.documents} if self.documents else {}
        thinks = next((switch for switch in switches if switch is not None), None)
        if thinks is not None and "thinking" not in self.chat_template_kwargs:  # its other name
            variables["enable_thinking"] = thinks
        variables |= self.chat_template_kwargs
        return json_text(variables) if variables else None

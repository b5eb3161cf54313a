"""SmolLM3: calls as in Hermes, and an answer that starts on the line after its reasoning."""

from gateway.chat_formats.format import ReasoningTags
from gateway.chat_formats.hermes import Hermes


class SmolLM3(Hermes):
    reasoning = ReasoningTags(gap="\n")


SMOLLM3 = SmolLM3()

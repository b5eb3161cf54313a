"""The template, if any, that a pooling model's text or pair goes through."""

import json
import re

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.chat_template import ChatTemplate, load_templates
from draftmesh.model.checkpoint.gguf.pooling import POOLING_KEY
from draftmesh.model.checkpoint.pooling import PoolingCheckpoint
from draftmesh.model.spec import ModelConfig

# Qwen3-Reranker was trained on this prompt, which its first checkpoints do not hold.
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN3 = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    f"<|im_start|>user\n<Instruct>: {_INSTRUCTION}\n<Query>: {{query}}\n<Document>: {{document}}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_FIELDS = {
    "{query}": "messages[-2].content",
    "{document}": "messages[-1].content",
    _INSTRUCTION: f"messages[0].content if messages[0].role == 'system' else {_INSTRUCTION!r}",
}


def _as_jinja(text: str) -> str:
    """From the form that GGUF files have."""
    pieces = re.split(f"({'|'.join(map(re.escape, _FIELDS))})", text)
    expressions = (_FIELDS.get(each) or json.dumps(each, ensure_ascii=False) for each in pieces)
    return "".join(f"{{{{ {each} }}}}" for each in expressions)


def load_pooling_template(
    checkpoint: PoolingCheckpoint, named_tokens: dict[str, str], override: str | None
) -> ChatTemplate | None:
    """A reranker's gets messages with the roles `query` and `document`."""
    own, _ = load_templates(checkpoint.files, named_tokens, override) or (None, None)
    if override or checkpoint.inputs.templated:
        return own
    if not (checkpoint.pooling.scores and isinstance(checkpoint.config, ModelConfig)):
        return None
    if given := checkpoint.text_config.get(POOLING_KEY, {}).get("template"):
        return ChatTemplate(_as_jinja(given), named_tokens)
    if own and all(re.search(f"[\"']{role}[\"']", own.source) for role in ("query", "document")):
        return own
    if not checkpoint.pooling.dense[0].rows:  # a classifier, which reads the pair as it is
        return None
    if checkpoint.text_config.get("model_type") == "qwen3":
        return ChatTemplate(_as_jinja(_QWEN3), named_tokens)
    raise DraftmeshError(
        f"{checkpoint.name} has no template for a query and a document; give one with "
        "--chat-template, for messages with those two roles"
    )

"""The tokenizer as a zip of Hugging Face's files, for a router that tokenizes by itself."""

import io
import json
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from gateway.generator import Texts


def bundle(chat_template: str | None, texts: Texts, _request: bytes) -> bytes:
    """Written from what the gateway uses, so that --chat-template holds. Runs in a preparer."""
    vocabulary = texts[""].vocabulary
    settings = vocabulary.named_tokens | ({"chat_template": chat_template} if chat_template else {})
    files = {
        "tokenizer.json": vocabulary.tokenizer.to_str(),
        "tokenizer_config.json": json.dumps(settings),
        "generation_config.json": json.dumps({"eos_token_id": sorted(vocabulary.end_tokens)}),
    }
    with ZipFile(data := io.BytesIO(), "w") as archive:
        for name, text in files.items():  # with no date, so that all gateways give one digest
            archive.writestr(ZipInfo(name), text, ZIP_DEFLATED, compresslevel=1)
    return data.getvalue()

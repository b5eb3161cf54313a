"""What a checkpoint's token ids mean."""

import hashlib
import json
from itertools import groupby

from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint import AnyCheckpoint
from draftmesh.model.checkpoint.files import Files, damaged
from draftmesh.model.checkpoint.tiktoken import tiktoken_text


def _named_tokens(files: Files) -> dict[str, str]:
    """Such as {"eos_token": "</s>"}."""
    entries = files.json("special_tokens_map.json") | files.json("tokenizer_config.json")
    return {
        name: token.get("content", "") if isinstance(token, dict) else token
        for name, token in entries.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }


def _set_start_token(tokenizer: Tokenizer, start: int, wanted: bool) -> None:
    """Has a prompt begin with the token, or not. Whatever else the tokenizer adds stays."""
    sample = tokenizer.encode("a")
    added = zip(sample.ids, sample.special_tokens_mask, strict=True)
    pieces = [piece for piece, _ in groupby(token if special else "$A" for token, special in added)]
    if wanted != (pieces[:1] == [start]):
        pieces = [start, *pieces] if wanted else pieces[1:]
        # A template names its tokens, and would misread a name with a space or a colon.
        tokens = [
            {"id": f"t{n}", "ids": [n], "tokens": [tokenizer.id_to_token(n)]}
            for n in set(pieces)
            if isinstance(n, int)
        ]
        names = [piece if piece == "$A" else f"t{piece}" for piece in pieces]
        tokenizer.post_processor = TemplateProcessing(names, None, tokens)


def tokenizer_text(checkpoint: AnyCheckpoint) -> str:
    text = checkpoint.files.text("tokenizer.json")
    if text is None and (text := tiktoken_text(checkpoint.files)) is None:
        raise DraftmeshError(
            f"{checkpoint.name} has no tokenizer.json; write one with transformers: "
            "AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)"
        )
    return text


class Vocabulary:
    def __init__(self, checkpoint: AnyCheckpoint) -> None:
        self.location = checkpoint.location
        text = tokenizer_text(checkpoint)
        try:
            self.tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise damaged(checkpoint.files.path_of("tokenizer.json"), error) from None
        # Some checkpoints keep the settings of their training run.
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.size = checkpoint.config.vocab_size  # the model's, which may be padded
        self.named_tokens = _named_tokens(checkpoint.files)
        start = self.tokenizer.token_to_id(self.named_tokens.get("bos_token", ""))
        wanted = checkpoint.files.json("tokenizer_config.json").get("add_bos_token")
        if start is not None and isinstance(wanted, bool):
            _set_start_token(self.tokenizer, start, wanted)
        ends = {self.tokenizer.token_to_id(self.named_tokens.get("eos_token", ""))}
        ends |= checkpoint.end_tokens
        self.end_tokens = {token for token in ends if token is not None and 0 <= token < self.size}

    def _tokens(self) -> dict[int, str]:
        return {token_id: token for token, token_id in self.tokenizer.get_vocab().items()}

    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(sorted(self._tokens().items())).encode()).hexdigest()

    def has_ids_of(self, other: "Vocabulary") -> bool:
        """Whether each id that both have is one token. Either may have more at its end."""
        ours, theirs = self._tokens(), other._tokens()
        return all(ours[token_id] == theirs[token_id] for token_id in ours.keys() & theirs.keys())

"""The sequences of one gateway's stream."""

from collections.abc import Mapping

from draftmesh.model.vision.spec import VisionSpec
from draftmesh.runtime.limits import check_open
from draftmesh.v1.common_pb2 import Open
from verifier_svc.prompt_images import PromptImages
from verifier_svc.sequence import Sequence


class OtherWeights(ValueError):
    """A gateway has not heard of a change yet."""


class Session:
    def __init__(self, vocab_size: int, max_length: int, vision: VisionSpec | None = None) -> None:
        self.sequences: dict[int, Sequence] = {}
        self.stepped_ns = 0  # when the engine last sent it a step
        self._vocab_size = vocab_size
        self._max_length = max_length
        self._vision = vision
        self.serve("", {})

    def serve(self, fingerprint: str, adapters: Mapping[str, str]) -> None:
        """They are as in the verifier's Hello, and the adapters in the order of their numbers."""
        self._fingerprint = fingerprint
        self._adapters = {named: number for number, named in enumerate(adapters.items())}
        for sequence in self.sequences.values():
            request = sequence.request
            sequence.adapter = self._adapters.get((request.adapter, request.adapter_fingerprint))

    def open(self, request: Open) -> Sequence:
        """Raises ValueError for a sequence that cannot be served."""
        if request.HasField("pooling"):
            raise ValueError("this verifier only generates; give all services the same --convert")
        check_open(request, self._vocab_size)
        adapter = (request.adapter, request.adapter_fingerprint)
        if any(adapter) and adapter not in self._adapters:
            raise OtherWeights("this verifier lacks the adapter, or has another version of it")
        if self._fingerprint and request.model_fingerprint not in ("", self._fingerprint):
            raise OtherWeights("the model's weights have just changed; try again")
        sequence = Sequence(request, self._adapters.get(adapter), images_of(request, self._vision))
        if request.sequence_id in self.sequences:
            raise ValueError("the sequence id is in use")
        if not len(sequence.tokens) <= sequence.max_length <= self._max_length:
            raise ValueError(
                f"the sequence must fit max_tokens and a context of {self._max_length}"
            )
        if not 0 <= request.scored_tokens < len(request.prompt_token_ids):
            raise ValueError("scored_tokens must lie within the prompt")
        self.sequences[request.sequence_id] = sequence
        return sequence


def images_of(request: Open, vision: VisionSpec | None) -> PromptImages:
    end = 0
    for tile in request.tiles:
        if not (vision and vision.takes(tile)):
            raise ValueError("this verifier's model takes no images, or none of that size")
        start, end = end, tile.start + tile.rows * tile.columns
        if tile.start < start or end >= len(request.prompt_token_ids):
            raise ValueError("images must lie in order, and before the prompt's last token")
    return PromptImages(request.tiles, bool(vision and vision.bidirectional != "none"))

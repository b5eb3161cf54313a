"""A prompt is scored once, for its first answer. Its other answers get copies."""

from collections.abc import Iterator

from draftmesh.v1.gateway_pb2 import GenerateResponse


class PromptScores:
    def __init__(self, n: int) -> None:
        """`n` is the number of answers to each prompt."""
        self._n = n
        self._scores: dict[int, GenerateResponse] = {}  # by prompt; each has only the scores
        self._held: dict[int, list[GenerateResponse]] = {}  # by prompt, until its scores come

    def share(self, responses: list[GenerateResponse]) -> Iterator[GenerateResponse]:
        """Gives those responses that can go out, and any that were waiting for them."""
        for response in responses:
            prompt, choice = divmod(response.index, self._n)
            self._held.setdefault(prompt, []).append(response)
            if not choice and prompt not in self._scores:
                self._scores[prompt] = GenerateResponse(prompt_logprobs=response.prompt_logprobs)
            for ready in self._held.pop(prompt) if prompt in self._scores else ():
                yield self._with_scores(ready, prompt)

    def _with_scores(self, response: GenerateResponse, prompt: int) -> GenerateResponse:
        if response.index % self._n == 0 or not response.HasField("seed"):
            return response
        scored = GenerateResponse()  # a new message, which is freed as soon as it is sent
        scored.CopyFrom(self._scores[prompt])
        scored.MergeFrom(response)
        return scored

from dataclasses import dataclass

from draftmesh.drafting.client import DrafterClient
from draftmesh.runtime.transport import OPEN_BYTES
from draftmesh.v1.common_pb2 import Budget, Draft, Open
from draftmesh.v1.drafter_pb2 import ProposeResponse

FOUR = Budget(tokens=4)


@dataclass(eq=False)
class Sequence:
    tokens: list

    def __post_init__(self):
        self.request = Open(sequence_id=7, prompt_token_ids=self.tokens)


def asking(*sequences):
    client = DrafterClient(lambda sequence, length: sequence.tokens[length:])
    for sequence in sequences:
        client.ask(sequence, FOUR)
    return client


def test_every_sequence_gets_a_draft_and_a_stale_one_counts_as_empty():
    first, second = Sequence([1, 2]), Sequence([3])
    client = asking(first, second)
    ids = [each.sequence_id for each in client.next_request(None).opens]
    drafts = [Draft(sequence_id=each, length=2, token_ids=[9]) for each in ids]
    assert client.drafts(ProposeResponse(drafts=drafts)) == [
        (first, FOUR, drafts[0]),
        (second, FOUR, Draft(length=1)),
    ]


def test_tokens_go_once_and_the_last_go_with_the_close():
    client = asking(sequence := Sequence([1, 2]))
    sequence.tokens.append(3)
    [extension] = client.next_request(None).extensions
    assert extension.token_ids == [3]
    sequence.tokens += [4, 5]
    client.close(sequence)
    assert client.next_request(None) is None  # one is in flight
    client.drafts(ProposeResponse())
    last = client.next_request(None)
    assert (last.extensions[0].token_ids, last.closes) == ([4, 5], [extension.sequence_id])
    assert client.drafts(ProposeResponse()) == [] and client.next_request(None) is None


def test_long_prompts_open_one_a_request_and_one_closed_before_that_is_never_sent():
    sequences = [Sequence([1] * OPEN_BYTES) for _ in range(3)]
    client = asking(*sequences)
    client.close(sequences[1])
    for sequence in sequences[::2]:
        assert len(client.next_request(None).opens) == 1
        assert [each[0] for each in client.drafts(ProposeResponse())] == [sequence]
    assert client.next_request(None) is None

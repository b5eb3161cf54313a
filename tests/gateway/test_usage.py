import pytest

from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.token_bytes import TokenBytes
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.v1.common_pb2 import Open, Sampling
from draftmesh.v1.gateway_pb2 import GenerateRequest
from draftmesh.v1.verifier_pb2 import Update
from gateway.answer import Answer, UsageCounter
from gateway.chat_formats.markup import Markup
from gateway.request.job import Job


@pytest.fixture
def count(target):
    """Takes each step's characters, of which all but the last were drafted, and draft's depth."""
    tokenizer = Vocabulary(Checkpoint(str(target))).tokenizer

    def count(*steps, stop=()):
        counter, job = (
            UsageCounter(),
            Job(GenerateRequest(), Open(sampling=Sampling(stop=stop)), Markup(), b""),
        )
        answer = Answer(job, 0, TokenBytes(tokenizer), counter)
        for text, depth in steps:
            update = Update(token_ids=map(tokenizer.token_to_id, text), draft_late=depth == "late")
            if isinstance(depth, int):
                update.draft_depth = depth
                update.drafted_sources.extend(["model"] * 2 * depth)
                update.accepted_sources.extend(["model"] * (len(text) - 1))
            answer.step(update, {})
        return counter.usage().speculation

    return count


def test_a_step_counts_once_at_each_depth_of_its_tree(count):
    counted = count(("a", 0), ("bcd", 4), ("e", 1), ("f", "late"), ("gh", 2))
    assert (counted.steps, counted.accepted, counted.late_drafts) == (5, 3, 1)
    assert (counted.steps_by_depth, counted.accepted_by_depth) == ([3, 2, 1, 1], [2, 1, 0, 0])


def test_tokens_after_a_stop_string_are_not_accepted(count):
    assert count(("a", 0), ("bcde", 3), stop=["c"]).accepted_by_depth == [1, 1, 0]


def test_an_update_with_no_token_changes_nothing(count):
    assert count(("a", 0), ("", 0), ("bc", 1)) == count(("a", 0), ("bc", 1))

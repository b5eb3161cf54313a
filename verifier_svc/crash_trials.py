import time
from collections.abc import Callable

from draftmesh.v1.verifier_pb2 import Update
from verifier_svc.scheduler import Chunk
from verifier_svc.sequence import Sequence

FLUSH_SECONDS = 0.05  # lets the message be sent before a step that may crash the process


def isolate_suspect(chunks: list[Chunk], tell: Callable[[Sequence, Update], None]) -> list[Chunk]:
    """A sequence that is suspected of crashing verifiers runs alone, once its gateway knows.

    If the process then dies, the gateway blames that sequence and none of its batch.
    """
    for chunk in chunks:
        if (sequence := chunk.sequence).suspected_of_crash:
            if not sequence.started_ns:
                tell(sequence, Update(sequence_id=sequence.request.sequence_id, trial_begun=True))
                time.sleep(FLUSH_SECONDS)
            return [chunk]
    return chunks

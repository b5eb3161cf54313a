from collections.abc import Callable

from draftmesh.sampling.sampler import Samplers
from verifier_svc.runner import Output
from verifier_svc.scheduler import Scheduler


def restart_failed_grammars(
    outputs: list[Output], samplers: Samplers, schedulers: list[Scheduler], wake: Callable[[], None]
) -> list[Output]:
    """Preempts the sequences whose shared lexer has failed, until each has one of its own.

    Other requests and rejected drafts fill that lexer too, so only a second failure counts.
    Returns the outputs of the other sequences.
    """
    kept = []
    for output in outputs:
        sequence = output.sequence
        if output.grammar_failed and not samplers.has_own_lexer(sequence):
            sequence.compiling = samplers.recompiling(sequence)
            sequence.compiling.add_done_callback(lambda _: wake())
            schedulers[sequence.dp_rank].remove(sequence)
            schedulers[sequence.dp_rank].add(sequence)
        else:
            kept.append(output)
    return kept

from collections import Counter
from collections.abc import Iterable

from verifier_svc.scheduler import Scheduler
from verifier_svc.sequence import Sequence


def choose_dp_rank(
    sequence: Sequence, schedulers: list[Scheduler], others: Iterable[Sequence]
) -> int | None:
    """The least loaded data-parallel rank, preferring those with a large prefix-cache hit.

    None if no rank has cached as many tokens as the request insists on.
    """
    wanted = sequence.request.min_cached_tokens
    if len(schedulers) == 1 and not wanted:
        return 0
    hits = [each.pool.lookup(sequence.table, sequence.reusable) for each in schedulers]
    enough, loads = wanted or len(sequence.tokens) / 2, Counter(each.dp_rank for each in others)
    dp_rank = min(range(len(hits)), key=lambda n: (hits[n] < enough, loads[n], -hits[n]))
    return dp_rank if hits[dp_rank] >= wanted else None

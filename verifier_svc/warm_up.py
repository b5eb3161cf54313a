"""Has a GPU hold the memory of the largest step, before a pool of size auto takes the rest."""

from verifier_svc.images import reserving_for_images
from verifier_svc.target import Target


def warm_up(target: Target, max_rows: int, max_uncommitted: int) -> None:
    """The limits are those of each pool's scheduler."""
    options, vision = target.options, target.vision
    logit_rows = (options.max_num_seqs + max_uncommitted) * target.group.parallelism.pools
    overrun = vision.indivisible_tokens - 1 if vision else 0  # of one image a step
    with reserving_for_images(target.image_encoder):
        target.warm_up(max_rows + overrun, logit_rows, options.block_size)

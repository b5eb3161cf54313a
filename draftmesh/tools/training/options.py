from dataclasses import dataclass

from draftmesh.config.drafters import HEAD_KINDS
from draftmesh.config.flags import REQUIRED, flag, integer, one_of, seconds
from draftmesh.config.options import ModelFlags, device_name


@dataclass(frozen=True, kw_only=True)
class TrainOptions(ModelFlags):
    prompts: str = flag(REQUIRED, "JSON Lines, or one prompt a line", metavar="FILE")
    out: str = flag(
        REQUIRED, "the head's folder; an interrupted run goes on from it", metavar="DIR"
    )
    kind: str = flag("mtp", "of head", one_of(*HEAD_KINDS))
    count: int | None = flag(None, "use only the first prompts", integer(2))
    max_tokens: int = flag(256, "most tokens an answer", integer(8))
    train_time: float = flag(600, "how long to train, once the answers are there", seconds)
    steps: int | None = flag(None, "train for this many steps instead", integer(1))
    answers: str | None = flag(
        None, "keep the answers here, for further heads (default: they are deleted)", metavar="DIR"
    )
    device: str = flag("auto", "auto, cpu, cuda or cuda:N", device_name)
    threads: int | None = flag(
        None, "(default: the cores that it may use)", integer(1, 1024, auto=True)
    )

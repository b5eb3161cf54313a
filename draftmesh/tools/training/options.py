from dataclasses import dataclass
from typing import Annotated, Literal

from draftmesh.config.compute import ModelFlags
from draftmesh.config.flags import REQUIRED, flag
from draftmesh.config.options import LogFlags
from draftmesh.config.values import Count, Device, File, Folder, Seconds, Threads, between


@dataclass(frozen=True, kw_only=True)
class TrainOptions(ModelFlags, LogFlags):
    prompts: File = flag(REQUIRED, "JSON Lines, or one prompt a line")
    out: Folder = flag(REQUIRED, "the head's folder; an interrupted run goes on from it")
    kind: Literal["mtp", "eagle3", "dflash"] = flag("mtp", "of head")
    count: Annotated[int, between(2)] | None = flag(None, "use only the first prompts")
    max_tokens: Annotated[int, between(8)] = flag(256, "most tokens an answer")
    train_time: Seconds = flag(600, "how long to train, once the answers are there")
    steps: Count | None = flag(None, "train for this many steps instead")
    answers: Folder | None = flag(None, "keep the answers here, for further heads")
    device: Device = flag("auto", "auto, cpu, cuda or cuda:N")
    threads: Threads | None = flag(None, "(default: the cores that it may use)")

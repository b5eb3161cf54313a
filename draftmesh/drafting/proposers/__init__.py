"""A file or a folder for each drafting method that needs none of the target's tensors."""

from contextlib import ExitStack
from dataclasses import dataclass

from draftmesh.config.options import DrafterOptions
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.v1.common_pb2 import Hello


@dataclass(frozen=True)
class Context:
    """What the drafter service gives to `Proposer.create`."""

    options: DrafterOptions
    vocabulary: Vocabulary  # the target's
    hello: Hello
    stack: ExitStack  # closes when the service ends

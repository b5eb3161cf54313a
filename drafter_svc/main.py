from contextlib import ExitStack
from dataclasses import replace

from draftmesh.config.drafters import Service
from draftmesh.config.options import DrafterOptions
from draftmesh.drafting.engine import Engine
from draftmesh.drafting.proposers import Context
from draftmesh.model.checkpoint.pooling import open_checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.runtime import process
from draftmesh.runtime.telemetry import metrics
from draftmesh.runtime.transport import PROTOCOL_VERSION
from draftmesh.v1.common_pb2 import Hello


def run(options: DrafterOptions) -> None:
    if options.drafters.is_auto:  # of this service's methods, only `ngram` needs no argument
        options = replace(options, drafter=(*options.drafter, "ngram"))
    vocabulary = Vocabulary(open_checkpoint(options))
    hello = Hello(
        protocol_version=PROTOCOL_VERSION, vocabulary_fingerprint=vocabulary.fingerprint()
    )
    with process.importing():  # a draft model brings in torch
        classes = options.drafters.proposer_classes(Service.DRAFTER)
    with ExitStack() as stack:
        context = Context(options, vocabulary, hello, stack)
        proposers = [proposer for each in classes for proposer in each.create(context)]
        engine = Engine(proposers, vocabulary.size)
        metrics.watch(
            "draftmesh_drafter_sequences", "Open.", [], lambda: {(): engine.open_sequences}
        )
        engine.serve(hello, options)

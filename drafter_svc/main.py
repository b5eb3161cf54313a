from contextlib import ExitStack

from drafter_svc.ngram import NgramProposer
from drafter_svc.ngram_index import NgramIndex
from drafter_svc.prediction import PredictionProposer
from drafter_svc.remote import RemoteProposer
from draftmesh.config.options import DrafterOptions
from draftmesh.drafting.engine import Engine
from draftmesh.drafting.proposer import Proposer
from draftmesh.drafting.server import serve
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.runtime import process
from draftmesh.runtime.telemetry import metrics
from draftmesh.runtime.transport import PROTOCOL_VERSION
from draftmesh.runtime.transport.network import Network
from draftmesh.v1.common_pb2 import Hello

_REMOTE_GRACE_SECONDS = 2  # so that the first requests do not miss a server that is there


def run(options: DrafterOptions) -> None:
    vocabulary = Vocabulary(Checkpoint(options.model, options.revision))
    hello = Hello(
        protocol_version=PROTOCOL_VERSION, vocabulary_fingerprint=vocabulary.fingerprint()
    )
    network = Network(options.mesh_tls_dir)
    with ExitStack() as stack:
        proposers: list[Proposer] = [PredictionProposer()]  # the most trusted first
        for address in options.drafters.arguments("grpc"):
            proposers.append(remote := RemoteProposer(network, address, hello, vocabulary.size))
            remote.connected.wait(_REMOTE_GRACE_SECONDS)
        if draft_model := options.drafters.draft_model:
            with process.importing():  # it brings in torch
                from drafter_svc.draft_model import loading

            proposers.append(stack.enter_context(loading(draft_model, vocabulary, options)))
        if not options.drafters or "ngram" in options.drafters:
            index = NgramIndex(
                options.ngram_max_match,
                prefer_newest=options.ngram_prefer == "newest",
                keep_all=options.ngram_keep == "all",
                max_entries=options.ngram_max_entries,
            )
            proposers.append(NgramProposer(index, shared=options.ngram_pool == "shared"))
        engine = Engine(proposers, vocabulary.size)
        metrics.watch(
            "draftmesh_drafter_sequences", "Open.", [], lambda: {(): engine.open_sequences}
        )
        greeting = Hello(predictions_only=len(proposers) == 1)
        greeting.MergeFrom(hello)
        serve(engine, greeting, options)

import gc
import logging

from draftmesh.config.options import VerifierOptions, step_rows
from draftmesh.model.checkpoint.pooling import PoolingCheckpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.model.loading import settings_for
from draftmesh.model.pooling import PoolingModel
from draftmesh.runtime import host, process
from draftmesh.runtime.devices import gpus
from draftmesh.runtime.transport import PROTOCOL_VERSION
from draftmesh.runtime.transport.health import Health
from draftmesh.runtime.transport.inbox import Inbox
from draftmesh.runtime.transport.interface import VERIFY
from draftmesh.runtime.transport.streams import serving_streams
from draftmesh.v1.common_pb2 import Hello, Resources
from draftmesh.v1.verifier_pb2 import VerifyRequest, VerifyResponse
from verifier_svc import telemetry
from verifier_svc.liveness import Liveness
from verifier_svc.pooling.engine import Limits, PoolingEngine

log = logging.getLogger(__name__)

_STEPS_A_BATCH = 2  # no stream waits for its next token here, and whole texts fill a step badly


def run(options: VerifierOptions, checkpoint: PoolingCheckpoint) -> None:
    checkpoint.require_plain(options)
    on_gpus = bool(gpus(options.device))
    limits = Limits(
        checkpoint.config.vocab_size,
        checkpoint.context(options.max_model_len),
        options.max_num_batched_tokens or _STEPS_A_BATCH * step_rows(None, on_gpus),
        options.max_num_seqs,
    )
    settings = settings_for(options, checkpoint)
    model = PoolingModel(checkpoint, settings)
    log.info("loaded %s, %s", checkpoint.name, checkpoint.kind)
    hello = Hello(
        protocol_version=PROTOCOL_VERSION,
        vocabulary_fingerprint=Vocabulary(checkpoint).fingerprint(),
        model_fingerprint=model.fingerprint,
        max_model_len=limits.max_length,
        max_num_seqs=limits.max_texts,
        resources=Resources(device=str(settings.kernels.device), kernels=settings.kernels.name),
    )
    host.return_freed_memory()
    host.keep_freed_memory()  # each piece's activations are as large as the last one's
    inbox, terminated = Inbox[VerifyRequest, VerifyResponse](), process.catch_sigterm()
    liveness = Liveness(lambda: model.progress, options.stall_timeout, terminated)
    engine = PoolingEngine(inbox, model, limits, liveness)
    telemetry.watch_sequences(engine.counts)
    health = Health(is_live=lambda: not liveness.stalled(), is_ready=lambda: not terminated())
    gc.freeze()
    with serving_streams(options, VERIFY, hello, inbox, health, engine.heartbeat):
        engine.run(options.drain_timeout)

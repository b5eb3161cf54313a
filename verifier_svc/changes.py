"""A verifier's side of a change of weights or adapters. verifier.proto has the protocol."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field

from draftmesh.config.options import VerifierOptions
from draftmesh.errors import DraftmeshError
from draftmesh.model.adapter_set import AdapterSet
from draftmesh.model.fingerprint import digest_of
from draftmesh.runtime.transport import dropped_fingerprints
from draftmesh.v1.common_pb2 import Hello, WeightSet
from draftmesh.v1.verifier_pb2 import ChangeReport, ChangeStep, Staged, VerifyResponse
from verifier_svc.engine import Engine, Gateway
from verifier_svc.target import Target
from verifier_svc.targets import Targets

log = logging.getLogger(__name__)

_SUFFIXES = {"raw_logprobs": "", "raw_logits": "-logits", "processed_logprobs": "-processed"}


def weights_hello(options: VerifierOptions, target: Target, adapters: AdapterSet) -> Hello:
    """The part of a verifier's greeting that a change replaces."""
    origin = digest_of(
        [options.model, options.revision, options.lora_modules, options.allow_changes]
    )
    # Replicas that report other kinds of logprobs must not share an answer either.
    suffix = _SUFFIXES[options.logprobs_mode]
    return Hello(
        model_fingerprint=target.fingerprint + suffix,
        block_fingerprint=target.block_fingerprint,
        adapters={name: each + suffix for name, each in adapters.fingerprints.items()},
        weights=WeightSet(origin=origin),
    )


@dataclass
class _Change:
    hello: Hello  # once it is made
    staged_by: set[Gateway]
    committed: bool = False
    released_by: set[Gateway] = field(default_factory=set)


class Changes:
    """Runs on the engine's thread, between two steps."""

    def __init__(
        self,
        options: VerifierOptions,
        targets: Targets,
        hello: Hello,
        engine: Engine,
        on_new_target: Callable[[], None],
    ) -> None:
        """Keeps `hello`, which greets new gateways, up to date."""
        self._options, self._targets, self._hello, self._engine = options, targets, hello, engine
        self._on_new_target = on_new_target
        self._watchers: set[Gateway] = set()
        self._change: _Change | None = None
        self._serve()

    def advance(self) -> None:
        while self._engine.change_steps:
            self._take(*self._engine.change_steps.popleft())
        change = self._change
        if change and change.committed and self._watchers <= change.released_by:
            dropped = dropped_fingerprints(self._hello, change.hello)
            if not dropped & self._engine.fingerprints_in_use():
                self._switch(change.hello)

    def _take(self, gateway: Gateway, step: ChangeStep | None) -> None:
        """`step` is None when the gateway's stream has ended."""
        change = self._change
        version = change and change.hello.weights.version
        if step is None:
            self._watchers.discard(gateway)
            self._withdraw(gateway)
        elif step.watch:
            self._watchers.add(gateway)
            self._report({gateway})
        elif step.expect and self._options.allow_changes:
            self._targets.expect()
        elif step.HasField("stage"):
            staged = self._stage(gateway, step.stage)
            gateway.send(VerifyResponse(change=ChangeReport(staged=staged)))
        elif step.discard == version:
            self._withdraw(gateway)
        elif change and step.commit == version and gateway in change.staged_by:
            change.committed = True
            self._report(self._watchers)
        elif change and step.release == version:
            change.released_by.add(gateway)

    def _stage(self, gateway: Gateway, wanted: WeightSet) -> Staged:
        if not self._options.allow_changes:  # without mutual TLS, anyone could be asking
            return Staged(refusal="a verifier takes no changes; start each with --allow-changes")
        flagged = {each.name for each in self._options.lora_modules}
        for name in [name for name, source in wanted.adapters.items() if not source.path]:
            if name not in flagged:  # nothing would bring it back
                del wanted.adapters[name]
        if wanted == self._hello.weights:
            return Staged(hello=self._hello)
        if self._change and wanted == self._change.hello.weights:  # several gateways were asked
            self._change.staged_by.add(gateway)
            return Staged(hello=self._change.hello)
        if self._change or wanted.version <= self._hello.weights.version:
            return Staged(refusal="another change is under way", retryable=True)
        self._engine.liveness.working = False  # loading is no stall
        try:
            self._change = _Change(self._load(wanted), {gateway})
            return Staged(hello=self._change.hello)
        except DraftmeshError as error:
            refusal = str(error)
        except Exception as error:  # whatever the files hold, the old weights go on serving
            log.exception("new weights could not be loaded")
            refusal = f"they could not be loaded ({type(error).__name__}); see the verifier's log"
        self._targets.discard()
        new = (each.path for each in wanted.adapters.values() if each.version == wanted.version)
        missing = not all(map(os.path.exists, filter(None, new)))
        return Staged(refusal=refusal, missing_adapter=missing)

    def _load(self, wanted: WeightSet) -> Hello:
        """Reads only what differs from the set that runs."""
        now = self._hello.weights
        paths = dict.fromkeys(self._targets.current.adapters, "")
        for name in now.adapters.keys() - wanted.adapters.keys():
            paths.pop(name, None)
        for name, source in wanted.adapters.items():
            if not source.path:
                paths.pop(name, None)
            elif source != now.adapters.get(name):
                paths[name] = source.path
        model = "" if wanted.model == now.model else wanted.model.path
        target, adapters = self._targets.stage(model, sorted(paths.items()))
        hello = Hello()
        hello.CopyFrom(self._hello)
        hello.ClearField("adapters")
        hello.MergeFrom(weights_hello(self._options, target, adapters))
        hello.weights.CopyFrom(wanted)
        return hello

    def _withdraw(self, gateway: Gateway) -> None:
        if (change := self._change) and not change.committed:
            change.staged_by.discard(gateway)
            if not change.staged_by:
                self._change = None
                self._targets.discard()

    def _switch(self, hello: Hello) -> None:
        self._engine.liveness.working = False
        self._targets.commit()
        if hello.model_fingerprint != self._hello.model_fingerprint:
            self._on_new_target()
        self._hello.CopyFrom(hello)
        self._serve()
        self._change = None
        self._report(self._watchers)
        log.info(
            "now on version %d, fingerprint %s", hello.weights.version, hello.model_fingerprint
        )
        self._targets.discard()

    def _serve(self) -> None:
        hello, in_order = self._hello, self._targets.current.adapters
        adapters = {name: hello.adapters[name] for name in in_order}
        self._engine.serve(hello.model_fingerprint, adapters)

    def _report(self, gateways: set[Gateway]) -> None:
        change = self._change
        coming = change.hello if change and change.committed else None
        for gateway in gateways:
            gateway.send(VerifyResponse(change=ChangeReport(hello=self._hello, coming=coming)))

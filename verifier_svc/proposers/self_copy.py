"""`self`: drafts with a 4-bit copy of the target.

The copy reads the target's own keys and values, so it has no prefill and no cache. It writes only
the slots that the verifying pass is about to overwrite.
"""

from functools import partial

from torch import Tensor

from draftmesh.drafting.model_proposer import Batch
from draftmesh.drafting.proposer import Ask
from draftmesh.drafting.shortlist import OutputLayer, Shortlist
from draftmesh.model.loading import probe_pass, rounded_copy
from draftmesh_kernels import Span
from draftmesh_kernels.indexing import rows_of
from verifier_svc.proposers import Context
from verifier_svc.proposers.companion import CompanionProposer
from verifier_svc.sequence import Sequence
from verifier_svc.target import Companion, Target, on_all_ranks, span_of

_IDLE_ROUNDS = 100  # with no pass, after which the copy's learnt cost is no longer believed


class Copy(Companion):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        load = partial(rounded_copy, target.checkpoint, target.settings)
        # On a CPU the target serves meanwhile, unless steps are to wait for every draft.
        waits = target.kernels.asynchronous or target.options.draft_timeout == "none"
        # Rank 0 cannot see whether another's copy has loaded.
        self._loading = target.drafting_model("self", load, waits or target.group.size > 1)

    def is_ready(self) -> bool:
        return self._loading.result() is not None

    def warm_up(self) -> None:
        model = self._loading.result()
        assert model
        for rows in (1, 24):  # 4-bit matrices have kernels for few rows and for many
            probe_pass(model, rows)()

    @on_all_ranks
    def logits(
        self,
        tokens: list[int],
        spans: list[Span],
        rows: list[int],
        output: OutputLayer | None = None,
    ) -> Tensor:
        model, target = self._loading.result(), self._target
        assert model
        hidden = model.forward(tokens, target.local_spans(spans), target.cache)
        normed = model.normed(rows_of(hidden, rows))
        return (output or model.output_logits)(normed)


class SelfProposer(CompanionProposer[Copy]):
    name, companion = "self", Copy
    cost_shares = (0.4, 1)  # it reads 4.5 bits a weight for 12, or for 16
    first_choice = 0.9
    always_computes_root = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # A recurrent layer keeps nothing of a pass's nodes.
        self.recomputes_nodes = context.target.recurrent
        self._idle_rounds = 0
        self._shortlist = Shortlist.if_it_pays(context.target.model, context.target.model.config)

    def drafts_for(self, sequence: Sequence) -> bool:
        return self._model.is_ready() and super().drafts_for(sequence)

    def prepare(self, asks: list[Ask[Sequence]], deadline: float | None) -> None:
        self._idle_rounds += 1
        if self._idle_rounds % _IDLE_ROUNDS == 0:  # only a pass can show that it is fast again
            prior = self._context.cost.scaled(*self.cost_shares)
            self._cost = min(self._cost, prior, key=lambda cost: cost.ns(1))
        if self._run_passes(self._begin_rounds(asks), deadline):
            self._idle_rounds = 0

    def _logits(self, batch: Batch[Sequence]) -> Tensor:
        tokens: list[int] = []
        wanted: list[int] = []
        spans = []
        for expansions, paths in batch.items():
            sequence = expansions.sequence
            new = [sequence.tokens[-1], *(path[-1] for path in expansions.paths)]
            new = new if self.recomputes_nodes else new[-len(paths) :]
            end = len(sequence.tokens) + len(expansions.paths)
            spans.append(span_of(sequence, end - len(new), end, expansions.parents))
            tokens += new
            wanted += range(len(tokens) - len(paths), len(tokens))
        return self._model.logits(tokens, spans, wanted, self._short_output(batch))

"""A verifier's real model, scheduler and block manager in the test's process, with no gateway."""

from draftmesh.drafting.cost_model import CostModel
from draftmesh.drafting.tree import ROOT, Tree
from draftmesh.kv.coordinator import Coordinator
from draftmesh.kv.mapping import map_slice
from draftmesh.kv.slices import HostSlice
from draftmesh.model import sharding
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.model.ranks import RankGroup
from draftmesh.sampling.sampler import sampler_factory
from draftmesh.tools.cli.main import parse
from draftmesh.v1.common_pb2 import Lease, Transfer
from support.checkpoints import VOCAB_SIZE
from support.fakes import LocalService, audit_writer
from verifier_svc.images import Images
from verifier_svc.proposers import Context, create_proposers
from verifier_svc.runner import Runner
from verifier_svc.scheduler import Scheduler
from verifier_svc.sequence import Sequence
from verifier_svc.session import images_of
from verifier_svc.target import Target

NAN = 0xFF


class Pool(LocalService):
    """Lends and pulls at once, from the pool `lender`."""

    def __init__(self, total, memory):
        super().__init__(total)
        self.memory, self.lender = memory, None

    def lend(self, keys):
        self.lent = list(keys), self.blocks.policy.match(keys)
        return Lease()

    def pull(self, lease, keys, on_done, traceparent=""):
        lent_keys, sources = self.lender.lent
        assert lent_keys == keys
        blocks, _ = self.blocks.acquire("writer", len(keys))
        self.memory[blocks] = self.lender.memory[sources]
        self.publish(blocks, keys, 0)
        self.release(blocks)
        on_done(Transfer(outcome="done", moved_blocks=len(blocks)))


class Verifier:
    """Its pool starts full of NaN, and holds one sequence of `tokens`."""

    def __init__(self, model, file, *flags, drafter="none", rows=256, tokens=2000):
        _, options = parse(["verifier", str(model), f"--drafter={drafter}", "--threads=1", *flags])
        checkpoint, target = Checkpoint(str(model)), Target(options, RankGroup(), None)
        size, block_size = target.block_bytes, options.block_size
        chunk = max(rows, target.vision.indivisible_tokens if target.vision else 0)
        self.groups = sharding.groups(
            options.parallelism, checkpoint.config, size, block_size, chunk
        )
        total = self.groups.blocks_needed(tokens)
        file.write_bytes(bytes([NAN]) * total * size)
        target.map([own := HostSlice(total, size, str(file), size, 0)])
        self.service = Pool(total, map_slice(own))
        self.pool = Coordinator(self.service, target.block_fingerprint, self.groups)
        self.scheduler = Scheduler(self.pool, options.max_num_seqs, rows)
        cost, samplers = CostModel(1e6, 1e4), sampler_factory(Vocabulary(checkpoint))
        images = target.image_encoder and Images(target.image_encoder, cost, 1e5)
        self.runner = Runner(target, samplers, "raw_logprobs", images)
        self.target, self.accepted = target, 0
        self.proposers = create_proposers(
            Context(options, target, self.runner, cost, self.scheduler.reserve)
        )

    def answer(self, requests, right=None, adapter=None):
        """Returns their sequences, and each one's tokens with their logprobs.

        `right` has each one's whole text, from which trees are drafted.
        """
        vision = self.target.vision
        answers = {Sequence(each, adapter, images_of(each, vision)): [] for each in requests}
        for sequence in answers:
            self.scheduler.add(sequence)
        while chunks := self.scheduler.plan():
            for chunk in (chunk for chunk in chunks if chunk.tile):
                self.runner.encode(chunk)
            if not (chunks := [chunk for chunk in chunks if not chunk.tile]):
                continue
            outputs = self.runner.execute(chunks)
            for chunk, output in zip(chunks, outputs, strict=True):
                if update := self.runner.advance(output):
                    logprobs = (each.SerializeToString() for each in update.logprobs)
                    answers[chunk.sequence] += zip(update.token_ids, logprobs, strict=True)
                    self.accepted += len(update.accepted_sources)
            self.runner.keep_paths(outputs)
            for chunk in chunks:
                self.scheduler.commit(chunk)
                if chunk.samples and chunk.sequence.request.hand_off:
                    self.pool.lend(chunk.sequence.table)
                    self.scheduler.remove(chunk.sequence)
            tables = [sequence.table for sequence in self.scheduler.running]
            audit_writer(self.service, self.pool, tables, self.groups)
            for sequence, text in zip(answers, right or (), strict=False):
                sequence.draft = tree_for(text, len(sequence.tokens))
        self.pool.release_spares()
        self.service.audit()
        return list(answers), list(answers.values())


def tree_for(text, length):
    """None, a wrong one, or one whose right path has a wrong sibling before each node."""
    tree, parent = Tree(), ROOT
    for depth, token in enumerate(text[length : length + (0, 2, 3, 11, 5)[length % 5]]):
        tree.add(parent, (token + 1) % VOCAB_SIZE, 0.5, "test")
        wrong = length % 7 == depth == 0
        parent = tree.add(parent, (token + 2 * wrong) % VOCAB_SIZE, 0.5, "test")
    return tree

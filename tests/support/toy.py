"""A model in plain Python, in which every slot of the cache affects every later token."""

from draftmesh.drafting.proposer import TreeProposer
from draftmesh.drafting.tree import ROOT, Tree
from draftmesh.sampling.sampler import Samplers
from draftmesh.v1.verifier_pb2 import Update
from verifier_svc.runner import Output
from verifier_svc.walk import walk

VOCAB_SIZE, BLOCK_SIZE = 7, 4
POISON = VOCAB_SIZE - 1  # kills the verifier that computes it; the model never samples it


class Crash(Exception):
    pass


def next_slot(slots, token):
    return hash((*slots, token))


def sample(slots, request):
    return hash((*slots, request.sampling.seed, request.choice)) % POISON


def slots_of(tokens):
    slots = []
    for token in tokens:
        slots.append(next_slot(slots, token))
    return slots


def continuation(request, tokens, count):
    slots, new = slots_of(tokens), []
    while len(new) < count and not set(new[-1:]) & set(request.sampling.stop_token_ids):
        new.append(sample(slots, request))
        slots.append(next_slot(slots, new[-1]))
    return new


def score(slot):
    return slot % 1000


class Runner:
    """`memory` maps a block and an offset to a slot."""

    def __init__(self, memory):
        self.memory, self.samplers = memory, Samplers(None)

    def keep_paths(self, outputs):
        """`advance` has."""

    def top_tokens(self, outputs, count):
        return [[([0, 1], [0.6, 0.4])] * (1 + len(output.chunk.tree)) for output in outputs]

    def execute(self, chunks):
        return [Output(chunk, self.compute(chunk), None) for chunk in chunks]

    def compute(self, chunk):
        """For the last token and each node, the slots that it sees."""
        sequence, tree = chunk.sequence, chunk.tree
        slots = [self.memory.get(place(sequence, index), 0) for index in range(chunk.start)]
        for index in range(chunk.start, chunk.end):
            if sequence.tokens[index] == POISON:
                raise Crash
            slots.append(next_slot(slots, sequence.tokens[index]))
            self.memory[place(sequence, index)] = slots[-1]
        seen = {ROOT: slots}
        for node, parent in enumerate(tree.parents):
            seen[node] = [*seen[parent], next_slot(seen[parent], tree.tokens[node])]
            self.memory[place(sequence, chunk.end + node)] = seen[node][-1]
        return seen

    def advance(self, output):
        chunk, seen, sequence = output.chunk, output.features, output.sequence
        update = Update(sequence_id=sequence.request.sequence_id)
        for index in sequence.take_owed(chunk.end):
            update.prompt_logprobs.add(rank=score(seen[ROOT][index]))
        if not chunk.samples:
            return update if update.prompt_logprobs else None
        path = walk(sequence, chunk.tree, lambda node: sample(seen[node], sequence.request))
        output.path = path
        for depth, node in enumerate(path):
            self.memory[place(sequence, chunk.end + depth)] = seen[node][-1]
        update.accepted_sources.extend(chunk.tree.sources[node] for node in path)
        update.token_ids.extend(sequence.tokens[chunk.end :])
        update.finish_reason = sequence.finish_reason
        return update


class HybridRunner(Runner):
    """Also keeps each slot in every windowed group, and the last one as a recurrent state.

    It asserts that both give back what the sequence's own blocks have.
    """

    def __init__(self, memory, groups, seen):
        super().__init__(memory)
        self.groups, self.seen, self.states = groups, seen, {}

    def compute(self, chunk):
        seen, table = super().compute(chunk), chunk.sequence.table
        slots = seen[ROOT]
        for window, its in zip(self.groups.windows, table.windows, strict=True):
            self.seen["given back"] += its.first_slot > 0
            for index in range(max(0, chunk.start + 1 - window), chunk.start):
                assert self.memory[place_in(its, index)] == slots[index]
            for index in range(chunk.start, chunk.end + len(chunk.tree)):
                self.memory[place_in(its, index)] = self.memory[place(chunk.sequence, index)]
        if table.restore:
            self.seen["restored"] += 1
            self.states[table.state] = [self.memory[block, 0] for block in table.restore]
        if self.groups.snapshot_blocks and chunk.start:
            assert self.states[table.state] == self.state_after(slots[chunk.start - 1])
        return seen

    def advance(self, output):
        update, chunk, sequence = super().advance(output), output.chunk, output.sequence
        table, end = sequence.table, chunk.committed
        slots = [self.memory[place(sequence, index)] for index in range(end)]
        for its in table.windows:
            for index in range(chunk.end, end):
                self.memory[place_in(its, index)] = slots[index]
        for position, blocks in table.due.items():
            if position <= end:
                for block, piece in zip(blocks, self.state_after(slots[position - 1]), strict=True):
                    self.memory[block, 0] = piece
        self.states[table.state] = self.state_after(slots[-1])
        return update

    def state_after(self, slot):
        return [(slot, piece) for piece in range(self.groups.snapshot_blocks)]


def place_in(window, index):
    assert index >= window.first_slot
    return window.blocks[(index - window.first_slot) // BLOCK_SIZE], index % BLOCK_SIZE


def place(sequence, index):
    return sequence.table.blocks[index // BLOCK_SIZE], index % BLOCK_SIZE


class Proposer(TreeProposer):
    """Knows the answer, and puts wrong guesses in and beside it."""

    def __init__(self, rng):
        super().__init__("toy")
        self.rng = rng

    def prepare(self, asks, deadline):
        for sequence in (ask.sequence for ask in asks):
            tree, parent = Tree(), ROOT
            for token in continuation(sequence.request, sequence.tokens, 3):
                if self.rng.random() < 0.3:
                    tree.add(parent, (token + 1) % POISON, 0.4, "toy")
                guess = token if self.rng.random() < 0.8 else (token + 2) % POISON
                parent = tree.add(parent, guess, 0.6, "toy")
            self.set_tree(sequence, tree)

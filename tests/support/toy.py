"""A model in plain Python, in which every slot of the cache affects every later token."""

from draftmesh.drafting.tree import ROOT, Tree
from draftmesh.v1.verifier_pb2 import Update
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

    has_head = False

    def __init__(self, memory):
        self.memory = memory

    def compiling(self, request):
        """It follows no grammar."""

    def keep_paths(self, outputs):
        """`advance` has."""

    def execute(self, chunks):
        return [self.compute(chunk) for chunk in chunks]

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

    def advance(self, chunk, seen):
        sequence = chunk.sequence
        update = Update(sequence_id=sequence.request.sequence_id)
        for index in sequence.take_owed(chunk.end):
            update.prompt_logprobs.add(rank=score(seen[ROOT][index]))
        if not chunk.samples:
            return update if update.prompt_logprobs else None
        path = walk(sequence, chunk.tree, lambda node: sample(seen[node], sequence.request))
        for depth, node in enumerate(path):
            self.memory[place(sequence, chunk.end + depth)] = seen[node][-1]
        update.accepted_sources.extend(chunk.tree.sources[node] for node in path)
        update.token_ids.extend(sequence.tokens[chunk.end :])
        update.finish_reason = sequence.finish_reason
        return update


def place(sequence, index):
    return sequence.table.blocks[index // BLOCK_SIZE], index % BLOCK_SIZE


class Proposer:
    """Knows the answer, and puts wrong guesses in and beside it."""

    def __init__(self, rng):
        self.rng = rng

    def open(self, sequence):
        pass

    close = open

    def propose(self, asks, deadline):
        trees = {sequence: Tree() for sequence in asks}
        for sequence, tree in trees.items():
            parent = ROOT
            for token in continuation(sequence.request, sequence.tokens, 3):
                if self.rng.random() < 0.3:
                    tree.add(parent, (token + 1) % POISON, 0.4, "toy")
                guess = token if self.rng.random() < 0.8 else (token + 2) % POISON
                parent = tree.add(parent, guess, 0.6, "toy")
        return trees

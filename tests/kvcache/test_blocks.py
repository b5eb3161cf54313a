import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from kvcache_svc.blocks import Blocks, Exhausted
from kvcache_svc.leases import Leases, NoLease

TOTAL, LEASE_SECONDS = 12, 10
TEXTS = st.text("ab", min_size=1, max_size=5)  # a letter a block
ANY = st.integers(0, 99)


def keys_of(text):
    return [text[: end + 1].encode() for end in range(len(text))]


class Table:
    def __init__(self, text, blocks, published):
        self.text, self.blocks, self.published = text, blocks, published


class Pool(RuleBasedStateMachine):
    """A block's contents are its key once it is written, and None from acquiring until then."""

    def __init__(self):
        super().__init__()
        self.now, self.reserved, self.contents = 0, [], {}
        self.blocks = Blocks(TOTAL, lambda first, n: self.reserved.extend(range(first, first + n)))
        self.leases = Leases(self.blocks, LEASE_SECONDS, lambda: self.now)
        self.tables, self.lent, self.pulls = [], {}, []

    def held(self):
        tables = [*self.tables, *self.pulls, *(table for table, _ in self.lent.values())]
        return {block for table in tables for block in table.blocks}

    def take(self, holder, count, keys):
        held, hits = self.held(), self.blocks.policy.match(keys)
        if count - len(hits) > TOTAL - len(held | set(hits)):
            with pytest.raises(Exhausted):
                self.blocks.acquire(holder, count, keys)
            return None
        blocks, cached = self.blocks.acquire(holder, count, keys)
        assert len(set(blocks)) == count
        assert [self.contents[block] for block in blocks[:cached]] == keys[: len(hits)]
        assert not held & set(blocks[cached:]), "a block has two owners"
        self.contents |= dict.fromkeys(blocks[cached:])
        return blocks, cached

    def write(self, holder, table, end):
        new = slice(table.published, end)
        self.contents |= zip(table.blocks[new], keys_of(table.text)[new], strict=True)
        self.blocks.publish(holder, table.blocks[new], keys_of(table.text)[new], new.start)
        table.published = end

    @rule(text=TEXTS, reusable=st.integers(0, 5))
    def acquire(self, text, reusable):
        if taken := self.take("writer", len(text), keys_of(text)[:reusable]):
            self.tables.append(Table(text, *taken))

    @precondition(lambda self: self.tables)
    @rule(which=ANY, letter=st.sampled_from("ab"))
    def extend(self, which, letter):
        table = self.tables[which % len(self.tables)]
        if taken := self.take("writer", 1, []):
            table.text, table.blocks = table.text + letter, table.blocks + taken[0]

    @precondition(lambda self: self.tables)
    @rule(which=ANY, count=st.integers(1, 5))
    def publish(self, which, count):
        table = self.tables[which % len(self.tables)]
        self.write("writer", table, min(len(table.blocks), table.published + count))

    @precondition(lambda self: self.tables)
    @rule(which=ANY)
    def release(self, which):
        self.blocks.release("writer", self.tables.pop(which % len(self.tables)).blocks)

    @rule()
    def disconnect(self):
        self.blocks.drop("writer")
        self.tables = []

    @rule(text=TEXTS)
    def lend(self, text):
        lease = self.leases.lend(keys_of(text))
        blocks = self.leases.find(lease).blocks
        self.lent[lease] = Table(text, blocks, len(blocks)), self.now + LEASE_SECONDS

    @precondition(lambda self: self.lent)
    @rule(which=ANY)
    def end_lease(self, which):
        self.leases.end(lease := list(self.lent)[which % len(self.lent)])
        del self.lent[lease]

    @rule(seconds=st.integers(1, LEASE_SECONDS))
    def wait(self, seconds):
        self.now += seconds
        self.leases.expire()
        for lease in [lease for lease, (_, end) in self.lent.items() if end <= self.now]:
            del self.lent[lease]
            with pytest.raises(NoLease):
                self.leases.end(lease)

    @rule(text=TEXTS)
    def start_pull(self, text):
        table = Table(text, [], 0)
        if taken := self.take(table, len(text), keys_of(text)):
            table.blocks, table.published = taken
            self.pulls.append(table)

    @precondition(lambda self: self.pulls)
    @rule(succeeds=st.booleans())
    def end_pull(self, succeeds):
        table = self.pulls.pop(0)
        if succeeds:
            self.write(table, table, len(table.blocks))
        self.blocks.drop(table)

    @invariant()
    def every_block_is_accounted_for(self):
        self.blocks.audit()
        assert self.blocks.free == TOTAL - len(self.held())
        assert self.held() <= set(self.reserved) and len(set(self.reserved)) == len(self.reserved)

    @invariant()
    def only_written_blocks_are_found_and_held_ones_stay(self):
        assert all(self.contents[block] == key for key, block in self.blocks.policy.cached.items())
        for table in [*self.tables, *(table for table, _ in self.lent.values())]:
            published = [self.contents[block] for block in table.blocks[: table.published]]
            assert published == keys_of(table.text)[: table.published]
            assert len(self.blocks.policy.match(published)) == table.published

    @invariant()
    def leaves_are_evicted_first(self):
        order = {key: place for place, key in enumerate(self.blocks.policy.idle.values())}
        assert all(place < order.get(key[:-1], TOTAL) for key, place in order.items())

    @invariant()
    def leases_pin_half_at_most(self):
        assert len({b for table, _ in self.lent.values() for b in table.blocks}) <= TOTAL // 2


TestPool = Pool.TestCase
TestPool.settings = settings(
    max_examples=250, stateful_step_count=60, deadline=None, derandomize=True, database=None
)


def cache(blocks, text):
    held, cached = blocks.acquire("writer", len(text), keys_of(text))
    blocks.publish("writer", held[cached:], keys_of(text)[cached:], cached)
    blocks.release("writer", held)


def test_the_least_recently_used_leaf_goes_first():
    blocks = Blocks(5, lambda first, count: None)
    for text in ("abc", "xy", "ab", "zz"):
        cache(blocks, text)
    assert set(blocks.policy.cached) == {b"a", b"ab", b"x", b"z", b"zz"}
    assert blocks.evicted == 2


def test_wrong_calls_change_nothing():
    blocks = Blocks(8, lambda first, count: None)
    (first, second), _ = blocks.acquire("writer", 2)
    blocks.publish("writer", [first], [b"a"], 0)
    for call, arguments in [
        (blocks.release, ("writer", [first, first])),
        (blocks.release, ("writer", [first, 5])),
        (blocks.release, ("another", [first])),
        (blocks.publish, ("writer", [first], [b"b"], 0)),
        (blocks.publish, ("writer", [second], [], 0)),
        (blocks.publish, ("another", [second], [b"b"], 0)),
        (blocks.acquire, ("writer", -1)),
    ]:
        with pytest.raises(ValueError, match=r"only held|at least"):
            call(*arguments)
    blocks.audit()
    assert (blocks.free, blocks.policy.cached) == (6, {b"a": first})


def test_when_memory_runs_out_cached_blocks_make_room():
    def reserve(first, count):
        if first:
            raise Exhausted

    blocks = Blocks(8, reserve)
    cache(blocks, "ab")
    with pytest.raises(Exhausted):
        blocks.acquire("writer", 3)
    assert len(blocks.policy.cached) == 2
    assert sorted(blocks.acquire("writer", 2)[0]) == [0, 1]


def test_the_audit_finds_a_lost_block():
    blocks = Blocks(8, lambda first, count: None)
    cache(blocks, "ab")
    blocks.policy.evict(1)
    with pytest.raises(AssertionError, match="lost"):
        blocks.audit()


def test_a_parent_outlasts_a_child_that_was_published_under_its_twin():
    blocks = Blocks(8, lambda first, count: None)
    cache(blocks, "a")
    twins, _ = blocks.acquire("writer", 2)
    blocks.publish("writer", twins, keys_of("ab"), 0)
    assert blocks.acquire("writer", 2, keys_of("ab"))[1] == 2
    blocks.release("writer", twins)
    blocks.drop("writer")
    assert list(blocks.policy.idle.values()) == [b"ab", b"a"]

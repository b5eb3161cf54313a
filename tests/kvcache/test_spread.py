"""A pool that is spread over two hosts, whose own pools disagree."""

import pytest

from draftmesh.kv.spread import SpreadService, ids_on
from draftmesh.v1.common_pb2 import Lease, Transfer
from support.fakes import LocalService, leading_cached

KEYS = [b"a", b"b", b"c"]


@pytest.fixture
def parts():
    parts = [LocalService(8), LocalService(5)]
    yield parts
    for part in parts:
        part.audit()


def test_a_hit_ends_where_one_host_has_evicted(parts):
    spread = SpreadService(parts)
    first, _ = spread.acquire(3, KEYS).result()
    spread.publish(first, KEYS, 0)
    spread.release(first)
    parts[1].release(parts[1].acquire(4, []).result()[0])
    assert leading_cached(spread, KEYS) == 1
    blocks, cached = spread.acquire(4, KEYS).result()
    assert (blocks[0], cached) == (first[0], 1)
    assert ids_on(0, blocks) != ids_on(1, blocks)
    spread.publish(blocks[1:3], KEYS[1:], 1)  # refused for a block that was a hit on either host
    spread.release(blocks)
    assert leading_cached(spread, KEYS) == 3


def test_blocks_come_from_all_hosts_or_from_none(parts):
    assert SpreadService(parts).acquire(6, KEYS).result() == ([], 0)


def test_a_load_or_a_pull_ends_with_its_last_part_and_is_as_good_as_its_worst(parts):
    spread, reports, outcomes = SpreadService(parts), [], []
    load = spread.load([0, 1, 2], KEYS)
    parts[1].loads[0].set_result(1)
    assert not load.done()
    parts[0].loads[0].set_result(3)
    assert load.result() == 1

    for part in parts:
        part.pull = lambda lease, keys, on_done, traceparent: reports.append(on_done)
    spread.pull(Lease(parts=[Lease(), Lease()]), KEYS, outcomes.append)
    reports[0](Transfer(outcome="late"))
    assert not outcomes
    reports[1](Transfer(outcome="done", moved_blocks=3))
    spread.pull(Lease(), KEYS, outcomes.append)
    assert [each.outcome for each in outcomes] == ["late", "failed"]


def test_a_load_whose_part_raises_does_not_wait_for_ever(parts):
    load = SpreadService(parts).load([0], KEYS[:1])
    parts[0].loads[0].set_result(1)
    parts[1].loads[0].set_exception(MemoryError())
    assert isinstance(load.exception(20), MemoryError)

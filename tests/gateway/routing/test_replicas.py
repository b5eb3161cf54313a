import asyncio
import socket
from collections import Counter

from gateway.routing import replicas
from gateway.routing.replicas import Replicas

PREFIXES = [bytes([number]) for number in range(200)]


class Link:
    def __init__(self, address):
        self.address, self.ready, self.load, self.full, self.sequences = address, True, 0, False, {}

    async def run(self, network):
        await asyncio.Event().wait()

    def disconnected(self):
        self.ready = False


def choices(group):
    return [group.choose(prefix, bool).address for prefix in PREFIXES]


def test_prefixes_spread_and_only_a_lost_replicas_move():
    group = Replicas([f"replica:{number}" for number in range(5)], Link)
    before = choices(group)
    assert min(Counter(before).values()) > 20
    group.links["replica:0"].ready = False
    assert {old for old, new in zip(before, choices(group), strict=True) if old != new} == {
        "replica:0"
    }


def test_a_prefix_goes_to_the_less_loaded_of_two_until_both_are_full():
    group = Replicas([f"replica:{number}" for number in range(5)], Link)
    chosen = []
    for _ in range(7):
        chosen.append(link := group.choose(b"popular", bool))
        link.load += 1
        link.full = link.load == 3
    assert chosen[:6] == chosen[:2] * 3 and len(set(chosen)) == 3


def test_a_names_replicas_come_and_go(monkeypatch):
    answers = ["127.0.0.2"]

    def resolve(name, port, *arguments, **keywords):
        assert name == "verifiers"
        if not answers:
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (ip, port)) for ip in answers]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(replicas, "RESOLVE_SECONDS", 0.001)

    async def watch():
        group = Replicas(["dns:verifiers:9"], Link)
        task = asyncio.create_task(group.run(None))

        async def until(ready, kept):
            async with asyncio.timeout(30):
                while (len(group.ready()), len(group.links)) != (ready, kept):
                    await asyncio.sleep(0.001)

        await until(ready=1, kept=1)
        answers.append("127.0.0.3")
        await until(ready=2, kept=2)
        busy = group.links["127.0.0.2:9"]
        busy.sequences[1] = "running"
        del answers[0]
        await until(ready=1, kept=2)
        assert set(choices(group)) == {"127.0.0.3:9"}
        answers.clear()  # a resolver's failure loses no replica
        busy.sequences.clear()
        await until(ready=1, kept=1)
        task.cancel()

    asyncio.run(watch())

import signal

import grpc
import pytest

from support.meshes import collect, eventually, start_mesh

GREEDY = {"temperature": 0, "ignore_eos": True}


def test_a_cancel_or_a_deadline_stops_the_work(mesh):
    """With the drafter frozen and no draft timeout, only a close can free the blocks."""
    drafter = mesh.processes["drafter"]
    drafter.send_signal(signal.SIGSTOP)
    try:
        stream = mesh.client.generate("Hello", **GREEDY)
        next(stream)
        assert mesh.held_blocks() > 0
        stream.close()
        mesh.audit()
        with pytest.raises(grpc.RpcError) as caught:
            list(mesh.client.generate("Hello", timeout=0.5, **GREEDY))
        assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        mesh.audit()
    finally:
        drafter.send_signal(signal.SIGCONT)


def test_a_frozen_or_dead_drafter_costs_only_speed(target):
    with start_mesh(target, "--drafter=ngram", "--draft-tokens=4", "--draft-timeout=500ms") as mesh:
        answers = (mesh.ask("Hello", **GREEDY) for _ in range(20))
        expected = next(each for each in answers if not each.speculation.late_drafts)
        assert expected.speculation.drafted > 0
        drafter = mesh.processes["drafter"]
        drafter.send_signal(signal.SIGSTOP)
        responses = list(mesh.client.generate("Hello", **GREEDY))
        assert collect(responses) == expected
        assert responses[-1].usage.speculation.drafted == 0
        drafter.send_signal(signal.SIGCONT)
        eventually(lambda: mesh.ask("Hello", **GREEDY).speculation == expected.speculation)
        stream = mesh.client.generate("Hello", **GREEDY)
        first = next(stream)
        drafter.kill()
        assert collect([first, *stream]) == expected

"""Chunks, hits, preemption and trees within and after an image change no bit."""

from itertools import count
from types import SimpleNamespace

import pytest
import torch

from draftmesh.drafting.cost_model import CostModel
from draftmesh.model.layers.encoder import finish
from draftmesh.model.layers.images import ImageRows
from draftmesh.v1.common_pb2 import Open, Sampling, Tile
from draftmesh_kernels import Span
from support import vision
from support.fakes import local_pool
from support.models import cache_for
from support.pictures import picture
from support.verifiers import NAN, Verifier
from support.vision import message, opening_of, write_seeing
from verifier_svc import images
from verifier_svc.images import Images
from verifier_svc.prompt_images import PausedPass, PromptImages
from verifier_svc.scheduler import Scheduler
from verifier_svc.sequence import Sequence
from verifier_svc.session import images_of

SAMPLING = {"max_tokens": 24, "temperature": 0, "logprobs": 5, "ignore_eos": True}
FIRST, SECOND, THIRD = picture(61, 43), picture(30, 90, seed=1), picture(30, 90, seed=2)


@pytest.mark.parametrize("name", ["smolvlm", "qwen3-vl", "qwen3.5", "gemma3", "gemma4"])
def test_every_schedule_gives_the_tokens_of_one_pass(name, tmp_path):
    folder = write_seeing(tmp_path, name)
    plain = Verifier(folder, tmp_path / "plain", rows=512)
    requests = [
        opening_of(folder, plain.target.vision.input, [each], sampling=SAMPLING)
        for each in (
            message("compare ", FIRST, "with", SECOND, "the next"),
            message("compare ", FIRST, "with", THIRD, "the next"),
            message(SECOND, SECOND),
            message("no image, but a text of some length"),
        )
    ]
    expected = []
    for request in requests:
        apart = Open(cache_nonce=bytes([len(expected) + 1]))
        apart.MergeFrom(request)
        expected += plain.answer([apart])[1]
    texts = [
        [*r.prompt_token_ids, *(t for t, _ in a)] for r, a in zip(requests, expected, strict=True)
    ]
    assert expected[0] != expected[1]
    length = len(requests[0].prompt_token_ids)
    whole = vision.logits_of(plain.target, requests[0], texts[0][length:-1])
    assert whole[length - 1 :].argmax(1).tolist() == texts[0][length:]

    # Its pool is too small for all at once, and its chunks are shorter than an image.
    tight = Verifier(folder, tmp_path / "tight", "--block-size=4", rows=7, tokens=length + 60)
    assert tight.answer(requests, texts)[1] == expected
    assert tight.accepted

    # A hit that ends within the last image.
    roomy, last = (
        Verifier(folder, tmp_path / "roomy", "--block-size=4", rows=11),
        requests[0].tiles[-1],
    )
    roomy.answer(requests[:1])
    scored = Open(scored_tokens=last.start + 5, sampling={"prompt_logprobs": 0})
    scored.MergeFrom(requests[0])
    [sequence], [answer] = roomy.answer([scored], texts)
    assert answer == expected[0]
    if name != "qwen3.5":  # whose recurrent state is kept only at a prompt's end
        assert last.start < sequence.admission.cached_tokens <= last.start + 5


def with_tile(length=40, start=2, side=4, bidirectional=False, digest=b"a"):
    tile = Tile(start=start, rows=side, columns=side, digest=digest)
    request = Open(prompt_token_ids=[side] * length, sampling=Sampling(max_tokens=9), tiles=[tile])
    return Sequence(request, images=PromptImages(request.tiles, bidirectional))


def decoding(scheduler):
    sequence = Sequence(Open(prompt_token_ids=[1], sampling=Sampling(max_tokens=99)))
    scheduler.add(sequence)
    return sequence


def encoder_of(pieces, device="cpu"):
    """Each piece takes 10 µs of its clock."""
    ticks = count(step=10_000)

    def encode(tile, multiplications):
        for _ in range(pieces):
            yield
        return torch.zeros(tile.rows * tile.columns, 8)

    ran = []
    encoder = SimpleNamespace(pieces=encode, end_piece=lambda: ran.append(1))
    encoder.device = torch.device(device)
    return Images(encoder, CostModel(1, 10_000), 1, ticks.__next__), ran


def test_encoding_shares_the_prefills_rows_and_takes_no_longer_than_they_would():
    scheduler, (encodings, ran) = Scheduler(local_pool(64, 4), 8, 64), encoder_of(100)
    stream = decoding(scheduler)
    scheduler.add(with_tile())
    scheduler.add(Sequence(Open(prompt_token_ids=[2] * 3, sampling=Sampling(max_tokens=1))))
    first, encoding, prompt = scheduler.plan(prefill_rows=10)
    assert (first.sequence, first.rows, prompt.rows) == (stream, 1, 3)
    assert (encoding.rows, encoding.tile_rows) == (0, 7)
    encodings.encode(encoding)
    assert len(ran) in (6, 7)


def test_an_image_that_cannot_be_chunked_takes_only_its_share_of_a_step(tmp_path):
    folder = write_seeing(tmp_path, "gemma3")
    verifier = Verifier(folder, tmp_path / "pool", "--block-size=4", rows=7)
    request = opening_of(folder, verifier.target.vision.input, [message(FIRST)], sampling=SAMPLING)
    whole, model, work = Verifier(folder, tmp_path / "whole"), verifier.target.model, []
    forward, plan = model.forward, verifier.scheduler.plan

    def counted(tokens, spans, cache, images=None, **more):
        work[-1] += len(tokens) * len((images and images.layers) or model.layers)
        return forward(tokens, spans, cache, images, **more)

    def preempting_once():
        work.append(0)
        for sequence in verifier.scheduler.running:
            if sequence.images.paused.rows > 7 and not preempted:
                preempted.append(sequence)
                verifier.scheduler.remove(sequence)
                verifier.scheduler.add(sequence)
                verifier.service.memory[[*verifier.service.blocks._empty]] = NAN
        return plan()

    model.forward, verifier.scheduler.plan, preempted = counted, preempting_once, []
    assert verifier.answer([request])[1] == whole.answer([request])[1]
    layers = len(model.layers)  # a step may take one more than its share of the 25 rows
    assert preempted and max(work) < 7 * layers + 25 < 25 * layers


def test_only_one_image_a_step_ends_its_parts():
    scheduler, (encodings, _) = Scheduler(local_pool(64, 4), 8, 14), encoder_of(0)
    for side in (4, 5):
        scheduler.add(with_tile(26, start=0, side=side, bidirectional=True, digest=bytes([side])))
    while tiles := [chunk for chunk in scheduler.plan() if not chunk.part]:
        encodings.encode(tiles[0])
    for sequence in scheduler.running:
        sequence.images.paused = PausedPass(sequence.images.places[0].end - 1)
    assert [(chunk.start, chunk.end, chunk.rows) for chunk in scheduler.plan()] == [(0, 16, 1)]


def test_a_pass_in_parts_gives_a_head_the_same_states(tmp_path):
    loaded = vision.load(folder := write_seeing(tmp_path, "gemma4"))
    model, [tile] = loaded.model, opening_of(folder, loaded.vision.input, [message(FIRST)]).tiles
    model._taps, rows = (0, 1, 3, len(model.layers)), tile.rows * tile.columns
    span = Span(range(rows // 16 + 1), 0, rows, images=[(0, tile.rows, tile.columns)])
    seen = ImageRows([*range(rows)], finish(loaded.image_encoder.pieces(tile)), "windowed")
    whole = model.forward([0] * rows, [span], cache_for(model, rows), seen)
    cache, features = cache_for(model, rows), None
    for layers in (range(1), range(1, 3), range(3, len(model.layers))):
        part = seen._replace(layers=layers, earlier=features)
        features = model.forward([0] * rows, [span], cache, part)
    assert torch.equal(features, whole)


@pytest.mark.parametrize(("device", "expected"), [("cpu", 5), ("cuda", 2)])
def test_a_gpu_holds_only_two_unfinished_encodings_and_all_end(device, expected):
    scheduler, (encodings, ran) = Scheduler(local_pool(256, 4), 8, 8), encoder_of(60, device)
    sequences, most = [with_tile(start=0, side=n, digest=bytes([n])) for n in (6, 5, 4, 3, 2)], 0
    for step in range(300):
        if step < len(sequences):  # each overtakes those before it
            scheduler.add(sequences[step])
        for chunk in scheduler.plan():
            if chunk.tile:
                encodings.encode(chunk)
            else:
                scheduler.remove(chunk.sequence)
        begun = [each for sequence in sequences for each in sequence.images.encodings.values()]
        most = max(most, sum(each.features is None for each in begun))
    assert (most, len(ran), scheduler.running) == (expected, 5 * 60, [])


def test_kept_encodings_are_bounded(monkeypatch):
    monkeypatch.setattr(images, "_CACHE_BYTES", 2 * 16 * 8 * 4)
    encodings, ran = encoder_of(1)
    for digest, total in zip(b"abacab", (1, 2, 2, 3, 3, 4), strict=True):
        scheduler = Scheduler(local_pool(64, 4), 8, 64)
        scheduler.add(with_tile(digest=bytes([digest])))
        encodings.encode(*scheduler.plan())
        assert len(ran) == total


def test_an_open_with_a_malformed_tile_is_refused(tmp_path):
    spec = vision.load(folder := write_seeing(tmp_path, "gemma3")).vision
    good = opening_of(folder, spec.input, [message(FIRST, SECOND)])
    assert len(images_of(good, spec).places) == 2
    with pytest.raises(ValueError, match="takes no images"):
        images_of(good, None)
    last = len(good.prompt_token_ids) - 25
    for wrong in ({"rows": 4}, {"rows": -5, "columns": -5}, {"start": 3}, {"start": last}):
        (bad := Open()).CopyFrom(good)
        bad.tiles[1].MergeFrom(Tile(**wrong))
        with pytest.raises(ValueError, match="images"):
            images_of(bad, spec)


@pytest.mark.parametrize("name", vision.FAMILIES)
def test_a_gpus_warm_up_encodes_a_tile_of_the_largest_size(name, tmp_path, monkeypatch):
    encoder, tokens = vision.load(write_seeing(tmp_path, name)).image_encoder, []
    pieces = encoder.pieces
    monkeypatch.setattr(encoder, "pieces", lambda t: tokens.append(t.rows * t.columns) or pieces(t))
    with images.reserving_for_images(encoder):
        tokens.clear()
    assert tokens[0] >= encoder.spec.max_tile_tokens

"""Images through real processes: every API, the promise, and what is computed only once."""

import json
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from support.commands import run
from support.meshes import start_mesh
from support.pictures import data_url, picture, saved
from support.scraping import scrape
from support.vision import message, write_seeing
from support.web import fetch

FIXED_CHAIN = ["--draft-tokens=3", "--draft-timeout=none"]
SETTINGS = {"max_tokens": 12, "temperature": 0, "logprobs": 3, "ignore_eos": True}
PNG = saved(picture())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_seeing(tmp_path_factory.mktemp("seeing"), "smolvlm")
    with start_mesh(folder, "--served-model-name=m", "--drafter=self", *FIXED_CHAIN) as mesh:
        yield mesh


def tiles(mesh, outcome="encoded"):
    return scrape(mesh.local.url)("draftmesh_image_tiles_total", outcome=outcome)


def ask_over_http(mesh, data, in_result=False):
    """Each API's reply to one conversation, with the image in a question or in a tool's result."""
    url, text = data_url(data), {"type": "text", "text": "what"}
    source = {"type": "base64", "media_type": "image/png", "data": b64encode(data).decode()}
    chat = [text, {"type": "image_url", "image_url": {"url": url, "detail": "low"}}]
    items = [{"type": "input_text", "text": "what"}, {"type": "input_image", "image_url": url}]
    blocks = [text, {"type": "image", "source": source}]
    chat, items, blocks = ([{"role": "user", "content": each}] for each in (chat, items, blocks))
    if in_result:
        look, call = {"role": "user", "content": "look"}, {"name": "f", "arguments": "{}"}
        calls = [{"id": "c", "type": "function", "function": call}]
        use = {"type": "tool_use", "id": "c", "name": "f", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "c", "content": blocks[0]["content"]}
        output = {"type": "function_call_output", "call_id": "c", "output": items[0]["content"]}
        answer = chat[0] | {"role": "tool", "tool_call_id": "c"}
        chat = [look, {"role": "assistant", "tool_calls": calls}, answer]
        items = [look, {"type": "function_call", "call_id": "c", **call}, output]
        blocks = [
            look,
            {"role": "assistant", "content": [use]},
            {"role": "user", "content": [result]},
        ]
    bodies = {
        "/v1/chat/completions": {"messages": chat, "max_tokens": 12},
        "/v1/responses": {"input": items, "max_output_tokens": 12},
        "/v1/messages": {"messages": blocks, "max_tokens": 12},
    }
    return [
        fetch(mesh, path, body | {"model": "m", "temperature": 0}) for path, body in bodies.items()
    ]


def texts_of(replies):
    chat, response, blocks = (reply.body for reply in replies)
    return {
        chat["choices"][0]["message"]["content"],
        response["output"][0]["content"][0]["text"],
        blocks["content"][0]["text"],
    }


def test_every_api_gives_one_answer_which_depends_on_the_image(server, tmp_path):
    (path := tmp_path / "a picture.png").write_bytes(PNG)
    [text] = texts_of(ask_over_http(server, PNG))
    parts = [
        {"type": "text", "text": "what"},
        {"type": "image_url", "image_url": {"url": data_url(PNG)}},
    ]
    for question in (
        message("what", picture()),
        {"role": "user", "content": ["what", path]},
        {"role": "user", "content": ["what", PNG]},
        {"role": "user", "content": ["what", picture()]},
        {"role": "user", "content": parts},
    ):
        answer = server.ask([question], max_tokens=12, temperature=0)
        assert answer.text == text
        assert len(server.client.tokenize([question])) == answer.usage.prompt_tokens
    other = saved(picture(seed=1))
    assert texts_of(ask_over_http(server, other)) != {text}
    [first], [second] = (texts_of(ask_over_http(server, each, True)) for each in (PNG, other))
    assert first != second


def test_the_terminal_sends_an_image_with_the_next_message(server, tmp_path):
    (path := tmp_path / "a picture.png").write_bytes(PNG)
    (large := tmp_path / "large.png").write_bytes(PNG + bytes(17 << 20))
    lines = f"/image {large}\nwhy\n/image {tmp_path}/none.png\n/image '{path}'\nwhat\n"
    flags = [f"--target={server.address}", "--max-tokens=12", "--temperature=0"]
    done = run("chat", *flags, typed=lines)
    expected = server.ask([message(picture(), "what")], max_tokens=12, temperature=0)
    assert "none.png" in done.stderr and "start over with /clear" in done.stderr
    assert printable(expected.text) in printable(done.stdout)


def printable(text):
    return "".join(filter(str.isalnum, text))


def test_a_damaged_image_is_refused_in_a_question_and_left_out_of_a_result(server):
    for reply in ask_over_http(server, PNG[:60]):
        assert reply.status == 400
        assert "is damaged" in json.dumps(reply.body)
    assert len(texts_of(ask_over_http(server, PNG[:60], in_result=True))) == 1
    with pytest.raises(grpc.RpcError, match="--allowed-media-domains"):
        server.ask([{"role": "user", "images": [{"url": f"{server.local.url}/health"}]}])


def test_no_image_is_encoded_twice_and_no_two_share_a_block(server):
    image, intro = picture(seed=7), "the same text comes first, and fills more than a block "
    before, question = tiles(server), [message(intro, image, "what")]
    first = server.ask_n(question, n=2, **SETTINGS)[0]
    assert tiles(server) == before + 5
    later = [*question, {"role": "assistant", "content": "a"}, message("and")]
    assert server.ask(later, **SETTINGS).usage.cached_tokens > first.usage.prompt_tokens - 16
    moved = server.ask([message("in another place ", image)], **SETTINGS)
    assert (tiles(server), moved.usage.cached_tokens) == (before + 5, 0)
    other = server.ask([message(intro, picture(seed=8), "what")], **SETTINGS)
    assert 16 <= other.usage.cached_tokens < len(server.client.tokenize([message(intro)]))
    assert other.logprobs != first.logprobs
    assert server.ask(question, cache_salt="another tenant", **SETTINGS) == server.ask(
        question, **SETTINGS
    )
    assert tiles(server) == before + 15


def test_a_batch_of_images_and_text_gives_each_its_own_answer(server):
    prompts = [[message("what", picture(20 + 9 * n, 40, n))] for n in range(4)] + ["the", "next"]
    alone = [server.ask(prompt, cache_salt="alone", **SETTINGS) for prompt in prompts]
    with ThreadPoolExecutor(len(prompts)) as threads:
        assert list(threads.map(lambda prompt: server.ask(prompt, **SETTINGS), prompts)) == alone
    assert all(each.speculation.accepted for each in alone[:4])

"""The writers of /v1/responses and /v1/messages, for any answer in any pieces."""

import json
from types import SimpleNamespace

import pydantic
import pytest
from anthropic.types import Message
from openai.types.responses import Response, ResponseStreamEvent

from draftmesh.v1.common_pb2 import FinishReason, Sampling
from draftmesh.v1.gateway_pb2 import GenerateResponse
from gateway.chat_formats import HERMES
from gateway.chat_formats.markup import Markup, Thinking
from gateway.chat_formats.parser import ChatParser
from gateway.errors import InvalidRequest, no_verifier
from gateway.frontends.anthropic import requests as messages
from gateway.frontends.anthropic.schema import MessagesBody
from gateway.frontends.anthropic.writer import MessageWriter
from gateway.frontends.bodies import Parser
from gateway.frontends.open_responses import requests as responses
from gateway.frontends.open_responses.schema import ResponsesBody
from gateway.frontends.open_responses.store import Store, Stored
from gateway.frontends.open_responses.writer import ResponseWriter
from gateway.request.models import Models

STOP, LENGTH = FinishReason.FINISH_REASON_STOP, FinishReason.FINISH_REASON_LENGTH
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
CALL = '<tool_call>{"name": "f", "arguments": {"a": "é"}}</tool_call>'
BROKEN = '<tool_call>{"name": "f", "arguments": {"a": 1, oops}}</tool_call>'
F = ("call", '{"a": "é"}')
# The model's text and why it ends; then the blocks.
CASES = [
    ("Yes.", STOP, [("text", "Yes.")]),
    ("<think>Hm.</think>Yes", LENGTH, [("reasoning", "Hm."), ("text", "Yes")]),
    (
        f"So{CALL}and{CALL}{CALL}Done",
        STOP,
        [("text", "So"), F, ("text", "and"), F, F, ("text", "Done")],
    ),
    (f"So{BROKEN}{CALL}", STOP, [("text", f"So{BROKEN}"), F]),
    (f"<think>Hm.{CALL}", STOP, [("reasoning", "Hm."), F]),
    (CALL, LENGTH, [F]),
]


def translate(shape, **body):
    return Parser(Models(("m",), ()), strict=True).parse(shape, json.dumps(body).encode())[0]


def response_writer(stream, tools=({"type": "function", "name": "f"},)):
    body = translate(ResponsesBody, input="Hi", stream=stream, tools=tools)
    generator = SimpleNamespace(token_bytes=None)
    return ResponseWriter(responses.generate_request({}, body)[1], Sampling(), generator, "m")


def message_writer(stream, **fields):
    body = translate(MessagesBody, messages=[{"role": "user", "content": "Hi"}], **fields)
    body.stream = stream
    return MessageWriter(messages.generate_request(body)[1], "m")


def parsed(pieces, reason=STOP, tool="f"):
    parser = ChatParser(Markup(Thinking.MAYBE, HERMES, {tool: {}}))
    made = [GenerateResponse() for _ in pieces]
    for piece, response in zip(pieces, made, strict=True):
        parser.add(piece, response)
    parser.finish("", made[-1], at_limit=reason == LENGTH)
    made[0].seed, made[-1].finish_reason = 1, reason
    return made


def events_in(data):
    events = []
    for text in data.decode().removesuffix("data: [DONE]\n\n").split("\n\n")[:-1]:
        name, content = text.split("\n")
        events.append(json.loads(content.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def streamed(writer, made):
    return events_in(writer.first_events() + b"".join(map(writer.events, made)))


def whole(writer, made):
    return json.loads(b"".join(writer.whole(made)))


def splits(text):
    return [list(text), *([text[:cut], text[cut:]] for cut in range(0, len(text), 5))]


def item_block(item):
    if item["type"] == "function_call":
        return "call", item["arguments"]
    return "text" if item["type"] == "message" else "reasoning", item["content"][0]["text"]


def content_block(block):
    if block["type"] == "tool_use":
        return "call", json.dumps(block["input"], ensure_ascii=False)
    return ("text", block["text"]) if "text" in block else ("reasoning", block["thinking"])


@pytest.mark.parametrize(("text", "reason", "blocks"), CASES)
def test_a_response_has_the_same_items_however_it_is_streamed(text, reason, blocks):
    unstreamed = whole(response_writer(False), parsed([text], reason))
    Response.model_validate(unstreamed)
    assert [*map(item_block, unstreamed["output"])] == blocks
    for pieces in splits(text):
        events = streamed(response_writer(True), parsed(pieces, reason))
        assert [event["sequence_number"] for event in events] == [*range(len(events))]
        final = events[-1]["response"]
        assert events[-1]["type"] == f"response.{unstreamed['status']}"
        assert [*map(item_block, final["output"])] == blocks
        for index, item in enumerate(final["output"]):
            added, *inner, done = (e for e in events if e.get("output_index") == index)
            assert (added["item"]["id"], done["item"]) == (item["id"], item)
            assert {event["item_id"] for event in inner} == {item["id"]}
            assert "".join(event.get("delta", "") for event in inner) == item_block(item)[1]
    for event in events:
        EVENT.validate_python(event)


@pytest.mark.parametrize(("text", "reason", "blocks"), CASES)
def test_a_message_has_the_same_blocks_however_it_is_streamed(text, reason, blocks):
    unstreamed = whole(message_writer(False), parsed([text], reason))
    Message.model_validate(unstreamed)
    assert [*map(content_block, unstreamed["content"])] == blocks
    ending = "max_tokens" if reason == LENGTH else "tool_use" if F in blocks else "end_turn"
    for pieces in splits(text):
        start, *events, delta, stop = streamed(message_writer(True), parsed(pieces, reason))
        assert (start["type"], stop["type"]) == ("message_start", "message_stop")
        assert delta["delta"]["stop_reason"] == unstreamed["stop_reason"] == ending
        texts = [""] * len(blocks)
        for event in (event for event in events if "delta" in event):
            keys = ("text", "thinking", "partial_json")
            texts[event["index"]] += "".join(event["delta"].get(key, "") for key in keys)
        assert texts == [text for _, text in blocks]


def test_a_call_that_the_limit_cuts_is_never_given_as_finished():
    made = parsed([CALL + CALL[:-16]], LENGTH)
    response = whole(response_writer(False), made)
    assert [item["status"] for item in response["output"]] == ["completed", "incomplete"]
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [*map(content_block, whole(message_writer(False), made)["content"])] == [F]


def test_a_call_that_has_begun_to_stream_is_ended_as_unfinished():
    strict = [{"type": "function", "name": "f", "strict": True}]
    made = parsed([CALL[:-16], ""], LENGTH)
    writer = message_writer(True, tools=[{"name": "f", "strict": True}])
    *_, piece, stop, delta, _ = streamed(writer, made)
    assert (piece["delta"]["partial_json"], stop["type"]) == ('{"a": "', "content_block_stop")
    assert delta["delta"]["stop_reason"] == "max_tokens"
    *_, cut, _ = streamed(response_writer(True, strict), made)
    (writer := response_writer(True, strict)).events(made[0])
    *_, failed, _, _ = events_in(writer.error_events(no_verifier()))
    for done in (cut, failed):
        assert (done["item"]["status"], done["item"]["arguments"]) == ("incomplete", '{"a": "')


def test_an_error_ends_a_stream_in_each_apis_shape():
    writer, [first, _] = response_writer(True), parsed(["Hi", ""])
    writer.events(first)
    *_, done, error, failed = events_in(writer.error_events(no_verifier()))
    assert (done["item"]["status"], failed["type"]) == ("incomplete", "response.failed")
    assert error["message"] == error["error"]["message"] == failed["response"]["error"]["message"]
    [error] = events_in(message_writer(True).error_events(no_verifier()))
    assert (error["type"], error["error"]["type"]) == ("error", "overloaded_error")


def test_a_custom_tool_in_a_namespace_is_a_function_only_to_the_model():
    tools = [{"type": "namespace", "name": "files", "tools": [{"type": "custom", "name": "patch"}]}]
    text = '<tool_call>{"name": "files.patch", "arguments": {"input": "a\\nb"}}</tool_call>'
    events = streamed(response_writer(True, tools), parsed([text], tool="files.patch"))
    [item] = EVENT.validate_python(events[-1]).response.output
    assert (item.type, item.namespace, item.name) == ("custom_tool_call", "files", "patch")
    assert item.input == "a\nb"
    body = translate(ResponsesBody, input=events[-1]["response"]["output"], tools=tools)
    [request], _ = responses.generate_request({}, body)
    [call] = request.messages[0].tool_calls
    assert (call.name, json.loads(call.arguments)) == (request.tools[0].name, {"input": "a\nb"})


@pytest.mark.parametrize("metadata", [{"a": "b" * 513}, {"a" * 513: "b"}, {"a": ["b"]}])
def test_the_metadata_that_a_response_keeps_is_short_text(metadata):
    with pytest.raises(InvalidRequest, match="metadata"):
        translate(ResponsesBody, input="Hi", metadata=metadata)


def test_an_adapter_cannot_take_the_base_models_name():
    models = Models(("m",), ("m", "a"))
    assert (models.adapter_of("m"), models.adapter_of("a")) == ("", "a")


def test_thinking_that_is_not_shown_still_goes_back_to_the_model():
    writer = message_writer(False, thinking={"type": "adaptive", "display": "omitted"})
    content = whole(writer, parsed([f"<think>Hé.</think>{CALL}"]))["content"]
    assert content[0]["thinking"] == ""
    body = translate(MessagesBody, messages=[{"role": "assistant", "content": content}])
    assert messages.tokenize_request(body).messages[0].reasoning == "Hé."


def test_a_system_prompt_that_is_joined_to_the_billing_header_is_kept():
    system, chat = (
        "x-anthropic-billing-header: cch=1;\n\nBe brief.",
        [{"role": "user", "content": ""}],
    )
    body = translate(MessagesBody, system=system, messages=chat)
    assert messages.tokenize_request(body).messages[0].content == "Be brief."


def test_a_conversation_that_the_server_should_hold_is_refused_and_not_left_out():
    thread = {"type": "continue", "previous_message_id": "msg_1"}
    data = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "thread": thread})
    with pytest.raises(InvalidRequest, match="thread"):
        Parser(Models(("m",), ()), strict=False).parse(MessagesBody, data.encode())


def test_an_empty_turn_of_the_user_does_not_make_the_answer_before_it_go_on():
    chat = [{"role": "assistant", "content": "Hi"}, {"role": "user", "content": []}]
    request = messages.tokenize_request(translate(MessagesBody, messages=chat))
    assert not request.continue_final_message


def test_a_response_is_continued_however_deep_the_settings_that_it_repeats():
    tool = {"type": "custom", "name": "f", "format": {"x": json.loads("[" * 198 + "]" * 198)}}
    writer = response_writer(False, [tool])
    whole(writer, parsed(["Yes."]))
    body = translate(ResponsesBody, input="Hi", previous_response_id=writer.id)
    [request], _ = responses.generate_request({writer.id: writer.snapshot()}, body)
    assert [message.content for message in request.messages] == ["Hi", "Yes.", "Hi"]


def test_the_store_forgets_the_least_recently_used():
    small, huge = Stored(b"x" * 1000, b""), Stored(b"x" * 9000, b"")
    store = Store(3 * small.size)

    def add(id_, stored):
        with store.running(id_, lambda: stored, keep=True):
            assert store.get(id_) is stored

    for id_ in "abc":
        add(id_, small)
    store.get("a")
    add("d", small)
    add("e", huge)
    assert [id_ for id_ in "abcde" if store.get(id_)] == ["a", "c", "d"]

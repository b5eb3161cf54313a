"""Reading a log for `draftmesh verify`, and joining a stream's chunks."""

import json

import msgspec
import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.tools.cli import verify
from draftmesh.tools.cli.main import parse
from draftmesh.tools.verify.answer import Answer
from draftmesh.tools.verify.log import read_log
from draftmesh.tools.verify.replies import Choice, Reply
from support.commands import free_address

CHOICE = {"text": "naïve\u2028", "finish_reason": "stop"}
GOOD = {"request": {"prompt": "Hi"}, "response": {"choices": [CHOICE]}}
CHAT = {"messages": [{"role": "user", "content": "Is it safe?"}]}
SHOWN, HIDDEN = {"message": {"content": "It is safe"}}, {"delta": {"content": " only if cooked."}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_log_from_windows_is_read(tmp_path, encoding):
    line = json.dumps(GOOD, ensure_ascii=False)
    (tmp_path / "log").write_bytes(f"{line}\r\n\r\n{line}".encode(encoding))
    exchanges, _ = read_log(tmp_path / "log", None)
    found = [(each.line, each.answers[0].prediction()) for each in exchanges]
    assert found == [(1, CHOICE["text"]), (3, CHOICE["text"])]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (json.dumps(GOOD)[:-9], "not JSON"),
        ("[" * 100_000, "recursion"),
        ([GOOD], "a request and a response"),
        (GOOD | {"request": {"input": "Hi"}}, "messages or a prompt"),
        (GOOD | {"request": {"prompt": "Hi", "n": 0}}, r"\$\.n"),
        (GOOD | {"request": {"prompt": "Hi", "seed": 2**63}}, "seed"),
        (GOOD | {"response": {"output": []}}, "no choices"),
        (GOOD | {"response": None}, "null"),
        (GOOD | {"response": {"choices": [{"text": 7}]}}, r"choices\[0\].text"),
        (GOOD | {"response": {"choices": [CHOICE, CHOICE]}}, "the same index"),
        (GOOD | {"response": {"choices": [CHOICE | HIDDEN]}}, "has 'delta'"),
        ({"request": CHAT, "response": {"choices": [SHOWN | HIDDEN]}}, "has 'delta'"),
        ({"request": CHAT, "response": {"choices": [SHOWN | CHOICE]}}, "has 'text'"),
        ({"request": CHAT, "response": [{"choices": [SHOWN | HIDDEN]}]}, "has 'message'"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    text = line if isinstance(line, str) else json.dumps(line)
    (tmp_path / "log").write_text(f"{json.dumps(GOOD)}\n{text}\n")
    with pytest.raises(DraftmeshError, match=f"line 2, cannot be checked: .*{cause}"):
        read_log(tmp_path / "log", None)


@pytest.mark.parametrize("text", ["", json.dumps(GOOD | {"response": {"error": {"code": 429}}})])
def test_a_log_without_answers_proves_nothing(tmp_path, text):
    (tmp_path / "log").write_text(text)
    with pytest.raises(DraftmeshError, match="has no answers"):
        read_log(tmp_path / "log", None)


def test_a_batchs_result_cannot_bring_a_request_of_its_own(tmp_path):
    (tmp_path / "log").write_text(json.dumps(GOOD))
    with pytest.raises(DraftmeshError, match="must have a custom_id"):
        read_log(tmp_path / "log", {})


def test_a_mesh_that_is_away_is_an_error_and_no_difference(tmp_path):
    (tmp_path / "log").write_text(json.dumps(GOOD))
    _, options = parse(["verify", str(tmp_path / "log"), f"--target=http://{free_address()}"])
    with pytest.raises(DraftmeshError, match=r"the connection to .* failed"):
        verify.run(options)


def joined(*choices):
    answer = Answer()
    for choice in choices:
        answer.add(msgspec.convert(choice, Choice), Reply())
    return answer


def call(arguments, **more):
    return {"function": {"name": "f", "arguments": arguments}, **more}


@pytest.mark.parametrize("finish_reason", ["stop", "length"])
def test_a_withdrawn_call_is_in_the_stream_only(finish_reason):
    stream = joined(
        {"token_ids": [1], "delta": {"tool_calls": [call("{}", index=0)]}},
        {"token_ids": [2], "delta": {"tool_calls": [call('{"a" ', index=1)]}},
        {"token_ids": [3], "delta": {"content": '{"a" 1'}, "finish_reason": finish_reason},
    )
    message = {"content": '{"a" 1', "tool_calls": [call("{}")]}
    whole = joined({"message": message, "finish_reason": finish_reason})
    assert stream.difference(whole).startswith("token 2 differs in tool_calls[1]")
    stream.drop_withdrawn_calls()
    assert stream.difference(whole) is None


def test_calls_are_compared_in_the_order_that_a_client_sees():
    def with_calls(place, *calls):
        return joined({"token_ids": [1], place: {"tool_calls": calls}, "finish_reason": "stop"})

    ours = with_calls("delta", call("[1]", index=0), call("[2]", index=1))
    assert ours.difference(with_calls("message", call("[1]", index=0), call("[2]"))) is None
    assert ours.difference(with_calls("delta", call("[1]", index=1), call("[2]", index=0)))
    assert ours.difference(with_calls("message", call("[2]", index=1), call("[1]", index=0)))


def test_text_that_was_held_back_names_all_its_tokens():
    pieces = ["a", "", "", "€"]
    stream = joined(*({"token_ids": [7], "text": piece} for piece in pieces))
    assert stream.difference(joined({"text": "a$"})).startswith("one of tokens 2 to 4 differs")


def test_numbers_may_be_text_but_text_stays_text(tmp_path):
    choice = {"index": 0.0, "seed": "9007199254740993", "text": "null", "stop_reason": "7"}
    (tmp_path / "log").write_text(json.dumps(GOOD | {"response": {"choices": [choice]}}))
    [exchange], _ = read_log(tmp_path / "log", None)
    assert exchange.answers[0].seed == 2**53 + 1
    ours = joined({"token_ids": [1], "text": "null", "stop_reason": "7"})
    assert ours.difference(exchange.answers[0]) is None

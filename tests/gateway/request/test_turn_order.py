import re

import pytest

from draftmesh.v1.gateway_pb2 import GenerateRequest
from support.chat_templates import HARMONY_TEMPLATE, TEMPLATES, chat_with

ROLES = ["system", "developer", "user", "user", "assistant", "system", "user"]
TURN = "{{ m.role[0] }}{{ m.content.split() | join }} "


def refusing(condition):
    check = "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"
    return "{% for m in messages %}" + check + TURN + "{% endfor %}"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (refusing("false"), "s0 s1 u2 u3 a4 s5 u6 "),
        (refusing("m.role == 'system' and not loop.first"), "s01 u2 u3 a4 u5 u6 "),
        (refusing("(m.role == 'user') != loop.index is odd"), "u0123 a4 u56 "),
        (
            "{% for m in messages | selectattr('role', '==', 'system') %}" + TURN + "{% endfor %}"
            "{% for m in messages | rejectattr('role', '==', 'system') %}" + TURN + "{% endfor %}",
            "s0 s1 u2 u3 a4 u5 u6 ",
        ),
    ],
    ids=["any order", "one system turn", "only alternating", "system turns moved up"],
)
def test_every_text_keeps_its_place(source, expected):
    messages = [{"role": role, "content": str(number)} for number, role in enumerate(ROLES)]
    assert chat_with(source).render(GenerateRequest(messages=messages)) == expected


@pytest.mark.parametrize(
    "source", [TEMPLATES["GEMMA4"], HARMONY_TEMPLATE], ids=["gemma", "harmony"]
)
def test_a_result_follows_its_call_where_the_template_looks_for_it_only_there(source):
    def call(id_):
        return {"role": "assistant", "tool_calls": [{"id": id_, "name": f"Call{id_}"}]}

    def result(id_):
        return {"role": "tool", "tool_call_id": id_, "content": f"Result{id_}"}

    aside = {"role": "user", "content": "Aside0"}
    messages = [aside, call("1"), call("2"), aside, result("1"), result("2"), result("3")]
    messages += [call("1"), result("1")]  # some clients count each turn's calls anew
    prompt = chat_with(source).render(GenerateRequest(messages=messages))
    order = "Aside0 Call1 Result1 Call2 Result2 Aside0 Result3 Call1 Result1"
    assert re.findall(r"Aside\d|Call\d(?=\{|<.channel.>commentary json)|Result\d", prompt) == (
        order.split()
    )
    assert re.search(r"user(:|<.message.>)<tool_response>\nResult3", prompt)


# As Qwen 3.5's, Gemma 3's and MiniMax's templates refuse.
NEEDS_USER = refusing("'user' not in messages | map(attribute='role')")
ALTERNATING = refusing("(m.role == 'user') != loop.index is odd")
NEEDS_CALL = refusing("m.role == 'tool' and not (loop.previtem or {}).tool_calls")


@pytest.mark.parametrize(
    ("source", "roles", "expected"),
    [
        (NEEDS_USER, "system", "s0 u "),
        (NEEDS_USER, "system assistant", "s0 u a1 "),
        (NEEDS_USER, "assistant user", "a0 u1 "),
        (refusing("false"), "system assistant", "s0 a1 "),
        (ALTERNATING, "assistant user assistant assistant user", "u a0 u1 a23 u4 "),
        (NEEDS_CALL, "user tool", "u0 u<tool_response>1</tool_response> "),
        (NEEDS_USER, "tool", "u u<tool_response>0</tool_response> "),
    ],
)
def test_a_conversation_whose_start_was_cut_off_is_rendered(source, roles, expected):
    messages = [{"role": role, "content": str(n)} for n, role in enumerate(roles.split())]
    assert chat_with(source).render(GenerateRequest(messages=messages)) == expected

import pytest

from draftmesh.v1.gateway_pb2 import GenerateRequest
from support.chat_templates import chat_with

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

import random
from dataclasses import replace

import pytest

from draftmesh import join
from gateway.chat_formats import glm, hermes, invoke, llama3, qwen3_coder
from gateway.chat_formats.markup import Markup, Thinking
from support.answers import parse

NAMES = {"f": {}, "g": {}}
HERMES = Markup(Thinking.MAYBE, hermes.HERMES, NAMES)
LLAMA = Markup(Thinking.NEVER, llama3.LLAMA3, NAMES)
HARD = r'{"a": {"b": "} \" </tool_call> \\"}, "c": ["é"]}'
CALL_F = f'<tool_call>\n{{"name": "f", "arguments": {HARD}}}\n</tool_call>'
CALL_G = '<tool_call>{"arguments": {"x": 1}, "name": "g"}</tool_call>'
F, G = ("f", HARD), ("g", '{"x": 1}')
BROKEN = '<tool_call>{"name": "f", "arguments": {"a": "open}}</tool_call>'
UNCHANGED = None
TYPES = {"s": "string", "n": "integer", "l": "array"}
SCHEMA = {"properties": {name: {"type": kind} for name, kind in TYPES.items()}}
QWEN = Markup(Thinking.MAYBE, qwen3_coder.QWEN3_CODER, {"f": SCHEMA})
BARE, N = "<function=f>\n<parameter=n>\n1\n</parameter>\n</function>", ("f", '{"n": 1}')
GLM, MINIMAX = (replace(QWEN, calls=each) for each in (glm.GLM47, invoke.MINIMAX_M2))
GLM_CALL = "<tool_call>f<arg_key>s</arg_key><arg_value>a</tool_call>"  # these lack an end tag
INVOKE, S = '<invoke name="f"><parameter name="s">a</invoke>', ("f", '{"s": "a"}')
RAW = '{"a\t": "x\ny \\d \\users \\n"}'
MENDED = r'{"a\t": "x\ny \\d \\users \n"}'


def tagged(*arguments, last="\n</parameter>"):
    inner = "\n</parameter>\n".join(f"<parameter={key}>\n{value}" for key, value in arguments)
    return f"<tool_call>\n<function=f>\n{inner}{last}\n</function>\n</tool_call>"


# markup, the model's text; then reasoning, text and calls
CASES = [
    (HERMES, " 1 < 2 <tool <think> \n", "", UNCHANGED, []),
    (HERMES, "<thin", "", UNCHANGED, []),
    (HERMES, "<think>\nHm </b>\n</think>\n\nYes.", "Hm </b>", "Yes.", []),
    (HERMES, "\n<think>cut short </thi", "cut short </thi", "", []),
    (replace(HERMES, thinking=Thinking.BEGUN), "Hm.</think>\n\n Yes", "Hm.", " Yes", []),
    (HERMES, f"<think>{CALL_G}</think>{CALL_F}", CALL_G, "", [F]),
    (HERMES, f"Wait.\n\n{CALL_F}\n{CALL_G}\n", "", "Wait.", [F, G]),
    (HERMES, f"{CALL_G} Done.", "", "Done.", [G]),
    (HERMES, '<tool_call>{"name": "f"}', "", "", [("f", "{}")]),
    (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"x\\": 1}"}', "", "", [("f", G[1])]),
    (HERMES, '<tool_call>{"name":"f","arguments":{"a": 1', "", UNCHANGED, []),
    (HERMES, 'a <tool_call>{"name": "other", "arguments": {}}</tool_call>', "", UNCHANGED, []),
    (HERMES, "<tool_call> nothing </tool_call> <tool_call>{oops}", "", UNCHANGED, []),
    (
        HERMES,
        '<tool_call>{"name": "f", "arguments": {"city": Oslo}}</tool_call>',
        "",
        UNCHANGED,
        [],
    ),
    (HERMES, '<tool_call>{"name": "f", "arguments": {"a": NaN}}', "", UNCHANGED, []),
    (HERMES, '<tool_call>{"arguments": {"a": 1e999}, "name": "f"}', "", UNCHANGED, []),
    (HERMES, '<tool_call>{"name": "f", "arguments": {"a": 1}, "b": 2}}', "", UNCHANGED, []),
    (HERMES, '<tool_call>{"name": "f", "arguments": {"a": ' + "[" * 200, "", UNCHANGED, []),
    (HERMES, f'<tool_call>{{"name": "g", "arguments": {G[1]}</tool_call>{CALL_F}', "", "", [G, F]),
    (HERMES, BROKEN + CALL_G, "", BROKEN, [G]),
    (HERMES, f"<think>I use <tool_call>.\n{CALL_F}\n{CALL_G}", "I use <tool_call>.", "", [F, G]),
    (replace(HERMES, parallel_calls=False), f"{CALL_F}\n{CALL_G}", "", "", [F]),
    (LLAMA, f'{{"name": "f", "parameters": {HARD}}}', "", "", [F]),
    (
        LLAMA,
        ' {"name": "g", "parameters": {"x": 1}}; '
        '{"type": "function", "name": "g", "parameters": {"x":1}}',
        "",
        "",
        [G, G],
    ),
    (LLAMA, '{"name": "Ada", "age": 36}', "", UNCHANGED, []),
    (LLAMA, '{"name": "f", "age": 36}', "", UNCHANGED, []),
    (LLAMA, 'Use {"name": "f", "parameters": {}}', "", UNCHANGED, []),
    (LLAMA, '{"name": ', "", UNCHANGED, []),
    (HERMES, f'<tool_call>{{"name": "f", "arguments": {RAW}}}', "", "", [("f", MENDED)]),
    (HERMES, f'<tool_call>{{"arguments": {RAW}, "name": "f"}}', "", "", [("f", MENDED)]),
    (HERMES, f"{BROKEN}\n{CALL_G}", "", BROKEN, [G]),
    (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "\\', "", UNCHANGED, []),
    (QWEN, f"So.\n\n{BARE}\n</tool_call>\n{BARE}", "", "So.", [N, N]),
    (QWEN, f"<think>Hm.\n{BARE}", "Hm.", "", [N]),
    (QWEN, f"Write `{BARE}`, or <function=g>.", "", UNCHANGED, []),
    (QWEN, tagged(("n", 1), last="") + BARE, "", "", [N, N]),
    (QWEN, tagged(("n", 1), ("s", " a\n"), last=""), "", "", [("f", r'{"n": 1, "s": " a\n"}')]),
    (QWEN, tagged(("s", "a</function>b")), "", UNCHANGED, []),
    (GLM, GLM_CALL * 2, "", "", [S, S]),
    (GLM, f"{GLM_CALL}b</arg_value></tool_call>", "", UNCHANGED, []),
    (MINIMAX, f"<minimax:tool_call>{INVOKE}{INVOKE}</minimax:tool_call>", "", "", [S, S]),
    (MINIMAX, f"<minimax:tool_call>{INVOKE}b</parameter></invoke>", "", UNCHANGED, []),
    (QWEN, tagged(("n", ""), ("s", ""), ("l", " ")), "", "", [("f", '{"s": ""}')]),
    (QWEN, tagged(("l", '["a\nb"]')), "", "", [("f", r'{"l": ["a\nb"]}')]),
]


@pytest.mark.parametrize(("markup", "raw", "reasoning", "text", "calls"), CASES)
def test_any_split_parses_the_same(markup, raw, reasoning, text, calls):
    rng = random.Random(0)
    splits = [[cut] for cut in range(len(raw))] + [range(len(raw))]
    splits += [sorted(rng.choices(range(len(raw)), k=6)) for _ in range(30)]
    for cuts in splits:
        pieces = [raw[a:b] for a, b in zip([0, *cuts], [*cuts, len(raw)], strict=True)]
        whole = join(parse(markup, pieces))
        assert (whole.reasoning, whole.text) == (reasoning, raw if text is UNCHANGED else text)
        assert [(call.name, call.arguments) for call in whole.tool_calls] == calls
        assert [call.index for call in whole.tool_calls] == list(range(len(calls)))
        assert len({call.id for call in whole.tool_calls}) == len(calls)


def test_arguments_stream_before_the_call_is_complete():
    first, second, _ = parse(HERMES, ['<tool_call>{"name": "f", "arguments": {"a', '": 1}}'])
    assert [(c.name, c.arguments) for c in (*first.tool_calls, *second.tool_calls)] == [
        ("f", '{"a'),
        ("", '": 1}'),
    ]

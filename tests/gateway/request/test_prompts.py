import itertools
import json
import signal

import jinja2
import pytest
from tokenizers import processors
from transformers import AutoTokenizer

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.chat_template import ChatTemplate, load_templates
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.v1.common_pb2 import Sampling
from draftmesh.v1.gateway_pb2 import GenerateRequest
from gateway.chat_formats.hermes import HERMES
from gateway.chat_formats.llama3 import LLAMA3
from gateway.chat_formats.markup import Thinking
from gateway.errors import ContextLengthExceeded, InvalidRequest
from gateway.request.chat import Chat
from gateway.request.prompts import Prompts
from gateway.request.sampling import SamplingRules
from support.checkpoints import AGENT_TEMPLATE, CHAT_TEMPLATE, edit_json

CHAT = [{"role": "system", "content": "<b>é</b> {{ 1 }}"}, {"role": "user", "content": " Hi "}]
BUSY_TEMPLATE = """{{- bos_token }}
{% for m in messages %}
    {% if m.role == 'skip' %}{% continue %}{% endif %}
    {% generation %}{{ m | tojson }}{% endgeneration %}
    {{ m.content | trim }}{{ eos_token }}
{% endfor %}
{% if tools is not none %}tools{% endif %}
{% if add_generation_prompt %}{{ strftime_now('%Y') }}{% endif %}"""
FUNCTION = {
    "name": "f",
    "description": "Does it.",
    "parameters": {"type": "object", "required": []},
}
TOOLS = [FUNCTION | {"parameters": json.dumps(FUNCTION["parameters"])}]
CALLED = [
    {"role": "developer", "content": "Be brief."},
    {"role": "assistant", "tool_calls": [{"id": "1", "name": "f", "arguments": '{"a":"é"}'}]},
    {"role": "tool", "tool_call_id": "1", "content": "42"},
]


def load_chat(folder, override=None, **parsers):
    checkpoint = Checkpoint(str(folder))
    named = Vocabulary(checkpoint).named_tokens
    return Chat(*load_templates(checkpoint.files, named, override), **parsers)


def render(chat, messages=CHAT, **fields):
    return chat.render(GenerateRequest(messages=messages, **fields))


def markup(chat, **fields):
    return chat.markup(GenerateRequest(), render(chat, tools=TOOLS, **fields), {"f": {}})


def test_a_template_file_renders_as_in_transformers(copy, target):
    (copy / "chat_template.jinja").write_text(BUSY_TEMPLATE)
    oracle = AutoTokenizer.from_pretrained(copy)
    expected = oracle.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    assert render(load_chat(copy)) == expected
    for override in (BUSY_TEMPLATE, str(copy / "chat_template.jinja")):
        assert render(load_chat(target, override)) == expected


def test_tools_calls_and_results_render_as_in_transformers(target):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"a": "é"}}}
    expected = AutoTokenizer.from_pretrained(target).apply_chat_template(
        [CALLED[0] | {"role": "system"}, {"role": "assistant", "tool_calls": [call]}, CALLED[2]],
        tools=[{"type": "function", "function": FUNCTION}],
        chat_template=AGENT_TEMPLATE,
        add_generation_prompt=True,
        enable_thinking=True,
        tokenize=False,
    )
    chat, kwargs = load_chat(target, AGENT_TEMPLATE), '{"enable_thinking": true}'
    assert render(chat, CALLED, tools=TOOLS, chat_template_kwargs=kwargs) == expected


def test_a_template_that_knows_no_tools_is_told_of_them_in_words(target):
    text = render(load_chat(target), CALLED, tools=TOOLS)
    assert text.startswith("<|start|>system\nBe brief.\n\nYou can call")
    assert json.dumps(FUNCTION) in text
    assert '<tool_call>\n{"name": "f", "arguments": {"a": "é"}}\n</tool_call>' in text
    assert "user\n<tool_response>\n42\n</tool_response>" in text


def test_named_templates_are_chosen_by_whether_there_are_tools(copy, target):
    named = [
        {"name": "tool_use", "template": "{{ tools | length }}"},
        {"name": "default", "template": CHAT_TEMPLATE},
    ]
    edit_json(
        copy / "tokenizer_config.json", chat_template=named, bos_token={"content": "<|start|>"}
    )
    assert render(load_chat(copy)) == render(load_chat(target))
    assert render(load_chat(copy), tools=TOOLS) == "1"


def test_the_template_tells_the_format_of_calls(target):
    assert markup(load_chat(target, AGENT_TEMPLATE)).calls is HERMES
    assert markup(load_chat(target, '{{ tools }} "parameters": ipython')).calls is LLAMA3
    unknown = "{{ tools }} <|START_ACTION|> ipython"
    assert markup(load_chat(target, unknown, tool_call_parser="hermes")).calls is HERMES
    with pytest.raises(InvalidRequest, match="format that is not supported"):
        markup(load_chat(target, unknown))


def test_the_prompt_tells_whether_the_model_will_think(target):
    chat = load_chat(target, AGENT_TEMPLATE)
    settings = ["{}", '{"enable_thinking": true}', '{"enable_thinking": false}']
    states = [markup(chat, chat_template_kwargs=kwargs).thinking for kwargs in settings]
    assert states == [Thinking.MAYBE, Thinking.BEGUN, Thinking.NEVER]
    for other in (load_chat(target), load_chat(target, AGENT_TEMPLATE, reasoning_parser="none")):
        assert markup(other).thinking is Thinking.NEVER


def test_the_start_token_is_added_once(target):
    vocabulary = Vocabulary(Checkpoint(str(target)))
    adding = processors.TemplateProcessing("<|start|> $A", None, [("<|start|>", 1)])
    vocabulary.tokenizer.post_processor = adding
    prompts = Prompts(vocabulary, load_chat(target), max_length=256)
    for request in (GenerateRequest(prompt="Hi"), GenerateRequest(messages=CHAT)):
        first, second, *_ = prompts.read(request).token_ids
        assert first == 1 != second


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "alternate"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_that_raises_refuses_the_request(target, source, cause):
    with pytest.raises(InvalidRequest, match=cause):
        render(load_chat(target, source))


def test_a_damaged_or_missing_template_is_refused_at_start(copy):
    (copy / "chat_template.jinja").write_text("\n{% for %}")
    with pytest.raises(DraftmeshError, match=r"chat template .* is damaged \(line 2"):
        load_chat(copy)
    with pytest.raises(DraftmeshError, match=r"cannot read absent\.jinja"):
        load_chat(copy, "absent.jinja")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% break %}", "'break' outside loop"),
        ("{% if a %}{% continue %}{% endif %}", "'continue' not properly in loop"),
        ("{% for a in b %}" * 30 + "{% endfor %}" * 30, "too many statically nested blocks"),
        ("{{ " + "(" * 2000 + " }}", "maximum recursion depth"),
        ("{{ " + "9" * 5000 + " }}", "Exceeds the limit"),
        ("{{ a | absent }}", "line 1: No filter named 'absent'"),
    ],
    ids=lambda value: value[:20],
)
def test_a_template_that_does_not_compile_is_refused_in_one_line(target, source, cause):
    with pytest.raises(DraftmeshError, match=rf"^the chat template .* \({cause}.*; correct it$"):
        load_chat(target, source)


def test_suppressed_tokens_get_a_bias_that_a_request_can_override(copy):
    edit_json(copy / "generation_config.json", suppress_tokens=[5, 6])
    checkpoint = Checkpoint(str(copy))
    rules = SamplingRules(checkpoint.files, Vocabulary(checkpoint), max_logprobs=20)
    sampling = rules.resolve(Sampling(logit_bias={6: 0, 7: 2}), room=100, has_grammar=False)
    assert dict(sampling.logit_bias) == {5: -100, 6: 0, 7: 2}


def test_defaults_come_from_the_generation_config(copy):
    def resolve(**given):
        checkpoint = Checkpoint(str(copy))
        rules = SamplingRules(checkpoint.files, Vocabulary(checkpoint), max_logprobs=20)
        s = rules.resolve(Sampling(**given), room=100, has_grammar=False)
        return s.temperature, s.top_k, s.top_p, s.repetition_penalty, s.max_tokens

    config = {"temperature": 0.5, "top_k": 20, "top_p": 0.75, "repetition_penalty": 1.25}
    edit_json(copy / "generation_config.json", **config, max_new_tokens=50)
    assert resolve() == (0.5, 20, 0.75, 1.25, 50)
    assert resolve(temperature=0, top_k=0, max_tokens=70) == (0, 0, 0.75, 1.25, 70)
    edit_json(copy / "generation_config.json", do_sample=False, max_new_tokens=500)
    assert resolve() == (0, 20, 0.75, 1.25, 100)
    edit_json(copy / "generation_config.json", top_p=7)
    with pytest.raises(DraftmeshError, match=r"generation_config\.json is damaged \(top_p"):
        resolve()


def test_llama_templates_get_one_call_a_turn(target):
    source = '{{ tools }} "parameters": ipython '
    source += "{% for m in messages %}{{ m.tool_calls | length }}{% endfor %}"
    calls = [{"name": "f"}, {"name": "f"}]
    assert render(load_chat(target, source), [{"role": "assistant", "tool_calls": calls}]).endswith(
        " 11"
    )


@pytest.mark.parametrize("content", ["one, two,", "Hi", ""])
def test_the_last_message_can_stay_open(target, content):
    chat, messages = load_chat(target), [*CHAT, {"role": "assistant", "content": content}]
    assert render(chat, messages, continue_final_message=True) == render(chat) + content
    closed = render(chat, messages, add_generation_prompt=False)
    assert closed == f"{render(chat)}{content}<|end|>\n"
    with pytest.raises(InvalidRequest, match="add_generation_prompt"):
        render(chat, messages, continue_final_message=True, add_generation_prompt=True)


@pytest.mark.parametrize("slow_when", ["==", "!="], ids=["as it is", "masked"])
def test_a_template_that_never_ends_is_stopped(target, slow_when):
    source = (
        "{% set text = messages[0].content %}{{ text }}"
        "{% if 'Go' in text and text[0] " + slow_when + " '<' %}"
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}{% endif %}"
    )
    prompts = Prompts(Vocabulary(Checkpoint(str(target))), load_chat(target, source), 256)
    with pytest.raises(ContextLengthExceeded, match="chat template takes over"):
        prompts.read(GenerateRequest(messages=[{"role": "user", "content": "<Go"}]))
    assert prompts.read(GenerateRequest(messages=CHAT)).token_ids
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)


@pytest.mark.parametrize(
    ("opening", "closing", "text", "visits"),
    [
        ("{% if not ns.found %}", "{% endif %}", "012", 4),
        ("{% if ns.found %}{% else %}", "{% endif %}", "012", 4),
        ("{% if not ns.found %}", "{% else %}-{% endif %}", "012---", 6),
        ("{% if not ns.found %}", "{% endif %}-", "0-1-2----", 6),
    ],
)
def test_a_search_ends_once_its_loop_has_no_more_to_do(opening, closing, text, visits):
    search = opening + "{{ n }}{% set ns.found = n == 2 %}" + closing
    source = "{% set ns = namespace(found=false) %}{% for n in range(6) %}" + search
    numbers = iter(range(6))
    template = ChatTemplate(source + "{% endfor %}", {})
    assert template.render([], {"range": lambda count: numbers}) == text
    assert next(numbers, 6) == visits


@pytest.mark.parametrize(("test", "is_linear"), [("b.final", True), ("b.final != a.final", False)])
def test_a_look_ahead_gives_the_same_text_and_reads_each_message_once(test, is_linear):
    source = (
        "{% for a in messages %}{% set ns = namespace(found=false) %}"
        "{% for b in messages[loop.index:] %}{% if " + test + " %}{% set ns.found = true %}"
        "{% endif %}{% endfor %}{{ ns.found | int }}{% endfor %}"
    )
    template, reads = ChatTemplate(source, {}), []

    class Message(dict):
        def __getitem__(self, key):
            reads.append(key)
            return super().__getitem__(key)

    for finals in itertools.product([False, True], repeat=5):
        messages = [Message(final=final) for final in finals]
        expected = jinja2.Template(source).render(messages=messages)
        reads.clear()
        assert template.render(messages, {}) == expected
        assert (len(reads) <= 2 * len(messages)) == is_linear


def test_an_open_message_tells_whether_the_model_is_thinking(target):
    chat, states = load_chat(target, AGENT_TEMPLATE), []
    for content in ("", "<think>Hm,", "<think>Hm.</think>It is", "It is"):
        messages = [{"role": "assistant", "content": content}]
        request = GenerateRequest(messages=messages, continue_final_message=True)
        states.append(chat.markup(request, chat.render(request), {}).thinking)
    assert states == [Thinking.MAYBE, Thinking.BEGUN, Thinking.NEVER, Thinking.NEVER]


def test_reasoning_effort_and_either_switch_reach_the_template(target):
    chat = load_chat(target, "{{ reasoning_effort }} {{ enable_thinking }} {{ thinking }}")
    assert render(chat, reasoning_effort="low") == "low True True"
    assert render(chat, reasoning_effort="none") == "none False False"
    off = '{"enable_thinking": false}'
    assert render(chat, reasoning_effort="low", chat_template_kwargs=off) == "low False False"
    with pytest.raises(InvalidRequest, match="reasoning_effort: must be one of"):
        render(chat, reasoning_effort="some")

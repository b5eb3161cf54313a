"""Published checkpoints, by name and with no flag: `make models`. About 17 GB of downloads."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from support.meshes import start_mesh

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

OLMO = "allenai/OLMo-2-0425-1B-Instruct"  # its chat template has no tools
# What makes each think, if it can.
MODELS = {
    "ibm-granite/granite-3.1-1b-a400m-instruct": None,
    "ibm-granite/granite-3.3-2b-instruct": {"thinking": True},
    "HuggingFaceTB/SmolLM3-3B": {"enable_thinking": True},
    OLMO: None,
}
DIRECT = {"enable_thinking": False}
QUESTIONS = [
    "Correct the spelling and give only the text: The quick brown fox jumps ovr the lazy dog, "
    "and then it runs into the forest to look for somthing to eat.",
    "Write a Python function that checks whether a number is prime.",
    "Why is the sky blue?",
]
GREEDY = {"temperature": 0, "max_tokens": 32, "logprobs": 2, "chat_template_kwargs": DIRECT}
WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "The name of the city"}},
        "required": ["city"],
    },
}


def user(text):
    return [{"role": "user", "content": text}]


def ask_all(mesh, each=map, **settings):
    return list(each(lambda question: mesh.ask(user(question), **GREEDY, **settings), QUESTIONS))


def check_the_promise(mesh, plain):
    drafted = ask_all(mesh, cache_salt="drafted")
    assert drafted == plain and sum(answer.speculation.accepted for answer in drafted) > 0
    cached = ask_all(mesh, cache_salt="drafted")
    assert cached == plain and all(answer.usage.cached_tokens for answer in cached)
    with ThreadPoolExecutor(len(QUESTIONS)) as threads:
        assert ask_all(mesh, threads.map, cache_salt="batched") == plain


def check_a_tool_call(chat):
    messages = user("What is the weather in Paris right now?")
    settings = {"tools": [{"type": "function", "function": WEATHER}], "max_tokens": 64}
    choice = chat(messages, DIRECT, **settings).choices[0]
    [call] = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and call.function.name == "get_weather"
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}
    answer = chat([*messages, choice.message, result], DIRECT, **settings).choices[0].message
    print(f"after its tool call: {answer.content!r}")
    assert "17" in answer.content


def check_reasoning(chat, thinking):
    completion = chat(user("What is 2 + 3? Be brief."), thinking, max_tokens=600)
    message, usage = completion.choices[0].message, completion.usage
    reasoned = usage.completion_tokens_details.reasoning_tokens
    print(f"after {reasoned} tokens of reasoning: {message.content!r}")
    assert message.reasoning and 0 < reasoned < usage.completion_tokens
    assert "5" in message.content and "<" not in message.content


@torch.no_grad()
def check_against_transformers(name, prompts, answers):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    best = []
    for question, prompt, answer in zip(QUESTIONS, prompts, answers, strict=True):
        theirs = tokenizer.apply_chat_template(user(question), add_generation_prompt=True, **DIRECT)
        assert prompt == theirs["input_ids"]
        tokens = torch.tensor([prompt + answer.token_ids])
        logits = model(tokens[:, :-1], logits_to_keep=len(answer.token_ids)).logits
        best += (logits.argmax(2) == tokens[:, len(prompt) :])[0].tolist()
    print(f"{sum(best)} of {len(best)} greedy tokens are float32 transformers' best")
    assert sum(best) >= 0.95 * len(best)


@pytest.mark.parametrize("name", MODELS)
def test_a_published_model(name):
    with start_mesh(name) as mesh:

        def chat(messages, variables, **settings):
            settings |= {"extra_body": {"chat_template_kwargs": variables}, "temperature": 0}
            return mesh.openai().chat.completions.create(model=name, messages=messages, **settings)

        print(f"\n{name} serves {mesh.client.model_info().max_model_len} tokens of context")
        prompts = [mesh.client.tokenize(user(q), chat_template_kwargs=DIRECT) for q in QUESTIONS]
        plain = ask_all(mesh, draft_tokens=0, cache_salt="plain")
        check_the_promise(mesh, plain)
        if name != OLMO:
            check_a_tool_call(chat)
        if MODELS[name]:
            check_reasoning(chat, MODELS[name])
    with start_mesh(name, "--max-num-batched-tokens=23") as mesh:
        assert ask_all(mesh) == plain
    check_against_transformers(name, prompts, plain)

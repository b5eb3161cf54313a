"""`draftmesh verify`, on logs that a real mesh has answered.

The weights are random, so the text has broken characters and seldom tokenizes as it was generated.
"""

import copy
import json
import math
import re
import shutil

import httpx2
import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.tools.cli import run_batch, verify
from draftmesh.tools.cli.main import parse
from support.adapters import write_adapter
from support.checkpoints import AGENT_TEMPLATE, edit_json
from support.commands import run
from support.meshes import start_mesh
from support.scraping import scrape

ASK = {"messages": [{"role": "user", "content": "Is it cold?"}], "max_tokens": 40}
TEXT = {"prompt": "the drafter guesses", "max_tokens": 40, "ignore_eos": True}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Zürich"]}}}
CITY |= {"required": ["city"], "additionalProperties": False}
FUNCTION = {"name": "weather", "parameters": CITY}
CALLING = ASK | {"tools": [{"type": "function", "function": FUNCTION}], "max_tokens": 300}
CALLING |= {"tool_choice": {"function": {"name": "weather"}}, "seed": 1}
CALLING |= {"chat_template_kwargs": {"enable_thinking": False}}
THINKING = {"chat_template_kwargs": {"enable_thinking": True}, "ignore_eos": True}
SPELT = TEXT | {"guided_regex": "[a-z ]{200}", "seed": 1}  # each token gives text
REQUESTS = {
    "unseeded": TEXT,
    "random seed": TEXT | {"seed": -1},
    "greedy": TEXT | {"temperature": 0, "repetition_penalty": 1.3},
    "choices": TEXT | {"n": 3},
    "prompts": TEXT | {"prompt": ["the", "drafter guesses"], "n": 2},
    "prompt ids": TEXT | {"prompt": [5, 6, 7]},
    "spelt": SPELT,
    "stop string": SPELT | {"stop": ["e", "ab"], "min_tokens": 5},
    "echo": TEXT | {"echo": True, "logprobs": 2, "n": 2, "return_token_ids": True},
    "scores": TEXT | {"echo": True, "logprobs": 1, "max_tokens": 0},
    "logprobs": ASK | {"logprobs": True, "top_logprobs": 2, "min_tokens": 40},
    "ids": ASK | {"return_token_ids": True, "prompt_logprobs": 1, "n": 2, "min_tokens": 40},
    "schema": ASK | {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}},
    "reasoning": ASK | THINKING | {"seed": 1},
    "call": CALLING,
    "cut call": CALLING | {"max_tokens": 44},
    "function": ASK | {"functions": [FUNCTION], "function_call": {"name": "weather"}, "seed": 1},
    "adapter": TEXT | {"model": "tuned"},
}


@pytest.fixture(scope="module")
def model(target, tmp_path_factory):
    folder = shutil.copytree(target, tmp_path_factory.mktemp("verify") / "model")
    edit_json(folder / "config.json", max_position_embeddings=1024)
    edit_json(folder / "tokenizer_config.json", chat_template=AGENT_TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def server(model):
    adapter = write_adapter(model, model.parent / "adapter")
    with start_mesh(model, "--served-model-name=tiny", f"--lora-modules=tuned={adapter}") as mesh:
        yield mesh


def route(request):
    return "/v1/chat/completions" if "messages" in request else "/v1/completions"


def answered(server, request):
    reply = httpx2.post(server.local.url + route(request), json=request, trust_env=False)
    assert reply.status_code == 200, reply.text
    return {"request": request, "response": reply.text if request.get("stream") else reply.json()}


@pytest.fixture(scope="module")
def log(server):
    return {name: answered(server, request) for name, request in REQUESTS.items()}


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture
def check(server, tmp_path, capsys):
    """Gives the lines about differences, and checks that the exit status goes with them."""

    def check(records, *flags, target=server.local.url):
        file, status = write(tmp_path / "log.jsonl", records), 0
        try:
            verify.run(parse(["verify", str(file), f"--target={target}", *flags])[1])
        except SystemExit as stop:
            status = stop.code
        *differences, check.summary = capsys.readouterr().out.splitlines()
        assert status == bool(differences)
        return differences

    return check


def test_the_meshs_own_answers_pass(server, log, check):
    assert check(log.values(), "--concurrency=4", target=server.address) == []
    tokens = sum(each["response"]["usage"]["completion_tokens"] for each in log.values())
    assert check.summary.startswith(f"{len(log)} of {len(log)} responses are the mesh's ({tokens} ")
    first = {name: each["response"]["choices"][0] for name, each in log.items()}
    assert first["call"]["finish_reason"] == "tool_calls" and first["stop string"]["stop_reason"]
    assert first["cut call"]["finish_reason"] == "length"
    assert first["cut call"]["message"]["tool_calls"] and first["reasoning"]["message"]["reasoning"]


def test_text_need_not_tokenize_as_it_was_generated(server, check):
    letters = [token for letter in "the" for token in server.client.tokenize(letter)]
    spelling = {"allowed_token_ids": letters, "temperature": 5, "seed": 1, "return_token_ids": True}
    record = answered(server, TEXT | spelling)
    [choice] = record["response"]["choices"]
    assert list(server.client.tokenize(choice["text"])) != choice.pop("token_ids")
    assert check([record]) == []


def test_a_long_answer_takes_few_passes_and_a_forged_one_is_cancelled(server, check):
    def steps_for(record, differences):
        before = scrape(server.local.url)("draftmesh_step_rows_count")
        assert len(check([record])) == differences
        server.audit()
        return scrape(server.local.url)("draftmesh_step_rows_count") - before

    digits = answered(server, TEXT | {"guided_regex": "[0-9]{900}", "max_tokens": 900, "seed": 1})
    assert 900 / 65 <= steps_for(digits, 0) <= 20
    digits["response"]["choices"][0]["text"] = "forged"
    assert steps_for(digits, 1) < 200


def test_streams_pass_as_text_or_as_chunks_unless_they_break_off(server, check):
    options = {"stream": True, "stream_options": {"include_usage": True}}
    names = ("choices", "echo", "ids", "call", "reasoning")
    texts = [answered(server, REQUESTS[name] | options) for name in names]
    lists = [
        each | {"response": [*map(json.loads, re.findall("data: ({.*)", each["response"]))]}
        for each in texts
    ]
    assert check(texts + lists) == []
    assert len(check(each | {"response": each["response"][:-2]} for each in lists)) == len(names)


def test_what_openais_client_takes_and_gives_passes(server, check):
    arguments = ASK | {"model": "tiny", "logprobs": True, "extra_body": {"top_k": 3, **THINKING}}
    reply = server.openai().chat.completions.create(**arguments)
    dumps = [reply.model_dump(), reply.model_dump(exclude_none=True), reply.model_dump_json()]
    assert check({"request": arguments, "response": dump} for dump in dumps) == []


def test_the_first_forged_token_is_named(server, check):
    record = answered(server, SPELT | {"logprobs": 0})
    [choice] = record["response"]["choices"]
    tokens, forged = choice.pop("logprobs")["tokens"], []
    for at in range(len(tokens)):
        choice["text"] = "".join([*tokens[:at], "#", *tokens[at + 1 :]])
        forged.append(copy.deepcopy(record))
    for number, (token, line) in enumerate(zip(tokens, check(forged), strict=True), 1):
        start = f"line {number}: token {number} differs in text: the mesh gives {token!r}, "
        assert line.startswith(f"{start}and the log has '#")


def one_bit(value):
    return math.nextafter(value, 0)


CALL = "choices.0.message.tool_calls"
EXTRA_CALL = {"function": {"name": "weather", "arguments": "{}"}}


@pytest.mark.parametrize(
    ("name", "path", "forge", "said"),
    [
        ("spelt", "choices.0.text", lambda t: t[:-5], "in text: .*the log has"),
        ("spelt", "choices.0.text", lambda t: t + "!", "token 41 .*gives no more, .* has '!'"),
        ("spelt", "choices.0.text", lambda t: "", "token 1 .*the log has no more"),
        ("spelt", "choices.0.text", lambda t: "\x1b[2J\n" + t, r"has '\\x1b\[2J\\n"),
        ("spelt", "choices.0.finish_reason", lambda _: "stop", "token 40 differs in finish_reason"),
        ("spelt", "choices.0.seed", lambda seed: seed + 1, "the seed differs"),
        ("spelt", "system_fingerprint", lambda _: "other", "the fingerprint differs.* has other"),
        ("spelt", "usage.completion_tokens", lambda n: n + 1, "counts 40 completion_tokens"),
        ("prompts", "usage.prompt_tokens", lambda n: 2 * n, "the usage differs"),
        ("unseeded", "choices.0.seed", lambda seed: seed + 1, "differs in text"),
        ("unseeded", "choices.0.seed", lambda _: None, "the log has no seed"),
        ("stop string", "choices.0.stop_reason", lambda _: "x", "differs in stop_reason"),
        ("choices", "choices", lambda c: c[:2], "is for 3 choices"),
        ("choices", "choices", lambda c: [*c[:2], c[1] | {"index": 2}], "choice 2: the seed"),
        ("prompts", "choices.3.text", lambda t: t + "!", "choice 3: .* differs in text"),
        ("logprobs", "choices.0.logprobs.content.6.logprob", one_bit, "token 7 .*gives -"),
        ("logprobs", "choices.0.logprobs.content.8.top_logprobs.1.logprob", one_bit, "token 9 "),
        ("logprobs", "choices.0.logprobs.content", lambda c: c[:-1], "token 40 .*has no more"),
        ("echo", "choices.1.logprobs.token_logprobs.-1", one_bit, "choice 1: token 40 "),
        ("scores", "choices.0.logprobs.token_logprobs.1", one_bit, "the prompt differs"),
        ("ids", "choices.1.token_ids.11", lambda token: token + 1, "choice 1: token 12 differs"),
        ("ids", "prompt_token_ids.3", lambda token: token + 1, "the prompt differs"),
        ("reasoning", "choices.0.message.reasoning", lambda t: t[1:], "in reasoning:"),
        ("reasoning", "choices.0.message.reasoning_content", lambda t: t + "!", "in reasoning_c"),
        ("call", f"{CALL}.0.function.arguments", lambda _: '{"city": "Rome"}', r"\].arguments"),
        ("call", f"{CALL}.0.function.name", lambda _: "weathers", r"tool_calls\[0\].name"),
        ("call", CALL, lambda calls: [], r"tool_calls\[0\].name"),
        ("call", CALL, lambda calls: [*calls, EXTRA_CALL], r"tool_calls\[1\]"),
        ("call", "choices.0.message.content", lambda _: "Trust me.", "in text"),
    ],
)
def test_a_forged_response_fails(log, check, name, path, forge, said):
    record = copy.deepcopy(log[name])
    *keys, last = (int(key) if key[-1].isdigit() else key for key in path.split("."))
    place = record["response"]
    for key in keys:
        place = place[key]
    place[last] = forge(place[last])
    [line] = check([record])
    assert re.search(said, line), line


def test_another_models_answer_fails_with_or_without_its_fingerprint(log, check):
    tuned = log["adapter"]
    base, unknown = (tuned | {"request": TEXT | {"model": name}} for name in ("tiny", "gone"))
    unmarked = base | {"response": tuned["response"] | {"system_fingerprint": None}}
    refused = log["spelt"] | {"request": SPELT | {"top_p": 7}}
    lines = check([base, tuned, unknown, unmarked, refused])
    assert lines[0].startswith("line 1: the fingerprint differs")
    assert re.match("line 3: the fingerprint differs.*no model named 'gone'", lines[1])
    assert re.match("line 4: .*token.* differs in text", lines[2])
    assert lines[3].startswith("line 5: the mesh refuses the request: top_p")
    assert check.summary.startswith("1 of 5 ")


def test_a_batchs_results_pass(server, tmp_path, check):
    bodies = [TEXT, ASK | {"stream": True}, TEXT | {"top_p": 7}]
    lines = [{"custom_id": f"{i}", "url": route(b), "body": b} for i, b in enumerate(bodies)]
    requests, results = write(tmp_path / "requests.jsonl", lines), tmp_path / "results.jsonl"
    flags = [f"--input-file={requests}", f"--output-file={results}"]
    run_batch.run(parse(["run-batch", *flags, f"--base-url={server.local.url}"])[1])
    records = [*map(json.loads, results.read_text().splitlines())]
    assert check(records, f"--requests={requests}") == []
    assert re.match("2 of 2 .*; 1 more had only an error", check.summary)
    with pytest.raises(DraftmeshError, match=r"line 1, .*--requests"):
        check(records)


def test_the_command_starts_a_mesh_of_its_own(model, log, tmp_path):
    """Under another name, on the portable kernels, and without the adapter."""
    renamed = log["logprobs"] | {"request": REQUESTS["logprobs"] | {"model": "tiny"}}
    file = write(tmp_path / "log.jsonl", [renamed, log["call"], log["adapter"]])
    result = run("verify", file, "--model", model, "--kernels=portable")
    assert result.returncode == 1, result.stderr
    assert re.fullmatch("line 3: the fingerprint differs.*\n2 of 3 .*\n", result.stdout)

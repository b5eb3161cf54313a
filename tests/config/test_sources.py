"""No mistake in a key leaves a server open or shows the key, and ~ is a home in every path."""

import dataclasses

import pytest

import draftmesh
from draftmesh.config.flags import flags_of
from draftmesh.errors import DraftmeshError
from draftmesh.tools.cli.main import _COMMANDS, parse


@pytest.fixture
def from_file(tmp_path):
    def read(text, command="serve"):
        (path := tmp_path / "flags.yaml").write_text(text)
        return parse([command, f"--config={path}"])[1]

    return read


def refusal(call, *arguments):
    with pytest.raises(DraftmeshError) as caught:
        call(*arguments)
    assert "s3cret" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    "value",
    [
        *("[~]", "[]", "''", "[s3cret, null]", "#s3cret", "\n- #s3cret", "\n- s3cret\n- #b\n-"),
        *("[[]]", "[{}]", "{s3cret: 1}", "[[s3cret]]", "false", "&s3cret"),
    ],
)
def test_a_file_with_an_empty_key_is_refused(from_file, value):
    assert "flags.yaml has an empty api-key" in refusal(from_file, f"model: m\napi-key: {value}")


@pytest.mark.parametrize("value", [None, "", [], [None], ["s3cret", None], [""], b"s3cret", True])
def test_a_program_with_an_empty_key_is_refused(value):
    assert "api-key" in refusal(draftmesh.serve("m", api_key=value).__enter__).replace("_", "-")


@pytest.mark.parametrize(
    "key",
    ["${MY_KEY}", "$MY_KEY", "$(MY_KEY)", "sk-${K:-s3cret}", "{{key}}", "%KEY%", "null", '""', " "],
)
def test_a_placeholder_is_no_key_from_any_source(key, from_file, monkeypatch):
    messages = [
        refusal(parse, ["gateway", "m", "--api-key", "s3cret", key]),
        refusal(from_file, f"model: m\napi-key: '{key}'"),
        refusal(draftmesh.serve("m", api_key=key).__enter__),
    ]
    monkeypatch.setenv("DRAFTMESH_API_KEY", f"s3cret,{key}")
    messages.append(refusal(parse, ["serve", "m"]))
    assert all("is malformed" in each and "unexpanded" in each for each in messages)


@pytest.mark.parametrize("key", ["pa$$word", "a$b", "$2b$12$abc", "x%41%", "EMPTY", "a(b){c}"])
def test_a_key_may_have_signs_in_it(key):
    assert parse(["serve", "m", "--api-key", key])[1].api_key == (key,)


@pytest.mark.parametrize(
    "line",
    [
        "serve m --apikey s3cret",
        "serve m --api-kye=s3cret",
        "serve m --admin-kye=s3cret",
        "serve --api-key a m s3cret",
        "verifier m --api-key s3cret",
        "--api-key s3cret serve m",
    ],
)
def test_a_misplaced_key_is_not_shown(line):
    assert "--help" in refusal(parse, line.split())


def test_a_misspelt_key_in_a_file_is_not_shown(from_file):
    assert "unrecognized arguments: --apiKey;" in refusal(from_file, "model: m\napiKey: s3cret")


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("DRAFTMESH_APIKEY", "API_KEY"),
        ("DRAFTMESH_API_KEYS", "API_KEY"),
        ("DRAFTMESH_API_KYE", "API_KEY"),
        ("DRAFTMESH_API_TOKEN", "API_KEY"),
        ("DRAFTMESH_API_KEY_FILE", "API_KEY"),
        ("DRAFT_MESH_API_KEY", "API_KEY"),
        ("draftmesh_api_key", "API_KEY"),
        ("DRAFTMESH_PROT", "PORT"),
        ("DRAFTMESH_CONFIGS", "CONFIG"),
        ("DRAFTMESH_SSL_CERT_FILE", "SSL_CERTFILE"),
        ("DRAFTMESH_TEMPRATURE", "TEMPERATURE"),
    ],
)
def test_a_near_miss_of_a_variable_is_refused(name, meant, monkeypatch):
    monkeypatch.setenv(name, "s3cret")
    expected = f"{name} is not a flag's variable; rename it DRAFTMESH_{meant}, or unset it"
    assert refusal(parse, ["gateway", "m"]) == expected
    assert refusal(draftmesh.serve("m").__enter__) == expected


def test_service_links_and_other_commands_variables_change_nothing(monkeypatch):
    plain = parse(["gateway", "m"])
    for service in ("DRAFTMESH", "DRAFTMESH_GATEWAY", "DRAFTMESH_HTTP", "DRAFTMESH_VERIFIER"):
        for suffix in ("PORT", "PORT_50051_TCP"):
            monkeypatch.setenv(f"{service}_{suffix}", "tcp://10.0.0.1:50051")
        for suffix in ("SERVICE_HOST", "SERVICE_PORT_HTTP", "PORT_50051_TCP_ADDR"):
            monkeypatch.setenv(f"{service}_{suffix}", "10.0.0.1")
    for name in ("DRAFTER", "VERIFIERS", "MAX_NUM_SEQS", "PROMPT", "SEED", "HOME", "VERSION"):
        monkeypatch.setenv(f"DRAFTMESH_{name}", "1")
    assert parse(["gateway", "m"]) == plain


@pytest.mark.parametrize("command", _COMMANDS)
def test_every_path_starts_at_the_home(command, from_file, monkeypatch):
    monkeypatch.setenv("HOME", "/h")
    forms = dict.fromkeys(("FILE", "DIR", "MODEL", "TEMPLATE"), "{0}/x")
    forms |= {"ADDRESS": "unix:{0}/x", "HOST:PORT": "unix:{0}/x", "NAME=PATH": "a={0}/x"}
    forms["SPEC"] = "[model:{0}/x, eagle3:{0}/y, grpc:unix:{0}/z]"
    flags = flags_of(_COMMANDS[command].options)
    lines = [
        f"{n}: {forms[f.spelling.title]}" for n, f in flags.items() if f.spelling.title in forms
    ]
    lines += [f"{name}: a" for name in ("prompt", "served_model_name") if name in flags]
    short, full = (from_file("\n".join(lines).format(h), command) for h in ("~", "/h"))
    assert short == full and "/h/x" in str(dataclasses.asdict(short))


def test_the_file_itself_and_a_variable_may_be_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("DRAFTMESH_SHM_DIR", "~/shm")
    (tmp_path / "f.yaml").write_text("model: ~/m\nkv-disk-dir: $HOME/kv")
    options = parse(["serve", "--config=~/f.yaml"])[1]
    assert (options.model, options.served_model_name) == (f"{tmp_path}/m", "~/m")
    assert (options.shm_dir, options.kv_disk_dir) == (f"{tmp_path}/shm", f"{tmp_path}/kv")


@pytest.mark.parametrize("path", ["~nobody-has-this-name/kv", "${NOT_SET_ANYWHERE}/kv"])
def test_a_path_that_cannot_be_expanded_is_refused(path):
    assert "expected a path, whose" in refusal(parse, ["serve", "m", f"--kv-disk-dir={path}"])

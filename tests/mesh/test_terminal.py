import re

from support.commands import free_port, run

GREEDY = ["--temperature=0", "--max-tokens=12"]


def test_show_drafts_colours_the_same_text_by_source(mesh):
    command = ["generate", "Hello", f"--target={mesh.address}", *GREEDY]
    plain, coloured = run(*command), run(*command, "--show-drafts")
    assert "\x1b[32m" in coloured.stdout
    assert re.sub(r"\x1b\[\d+m", "", coloured.stdout) == plain.stdout
    assert "model 8\x1b[0m, target 4" in coloured.stderr


def test_chat_remembers_until_it_is_cleared_and_survives_a_refusal(mesh):
    def answer(*turns):
        messages = [
            {"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(turns)
        ]
        return mesh.ask(messages, temperature=0, max_tokens=12).text

    typed = f"one\n\n/help\n{'x' * 300}\ntwo\n/clear\n/claer\ntwo\n/exit\nthree\n"
    result = run("chat", f"--target={mesh.address}", *GREEDY, typed=typed)
    expected = [answer("one"), answer("one", answer("one"), "two"), answer("two")]
    assert result.stdout == "\n".join([*expected, ""]).replace("\r", "\n")
    assert (result.returncode, result.stderr.count("the prompt is too long")) == (0, 1)
    assert result.stderr.count("/clear starts over") == 2


def test_a_proxy_in_the_environment_is_not_used_for_loopback(mesh, monkeypatch):
    monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{free_port()}")
    for name in ("no_grpc_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    assert run("generate", "Hello", f"--target={mesh.address}", *GREEDY).returncode == 0

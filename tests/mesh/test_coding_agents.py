"""Codex and opencode each read an image in a tool loop, set up as docs/agents.md says.

`make test-agents` runs this in a network namespace that has only loopback. The model's weights are
random, so a proxy makes it call the agent's tool for images and then answer. All else that the
agent sends reaches the mesh as it is, and the mesh's replies reach the agent.
"""

import json
import os
import re
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

from support.checkpoints import AGENT_TEMPLATE, write_checkpoint
from support.commands import require_program
from support.meshes import start_mesh
from support.pictures import picture
from support.vision import write_seeing
from support.web import fetch

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

PAGE = (Path(__file__).parents[2] / "docs" / "agents.md").read_text()
PORT = 8000  # as on that page
CONTEXT, OPENCODE_LIMIT = 49_152, 32_000
SMALL = {"max_position_embeddings": CONTEXT, "num_hidden_layers": 1}
TASK, ANSWER = "What is in photo.png?", "The loop has ended."


def documented(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE, re.S)[1]


class Codex:
    program, tool, argument, turns = "codex", "view_image", "path", "input"

    def set_up(self, home, project):
        (home / ".codex").mkdir()
        (home / ".codex" / "config.toml").write_text(documented("toml"))
        return ["codex", "exec", "--skip-git-repo-check", TASK]

    def prompt_tokens(self, mesh, body):
        return fetch(mesh, "/v1/responses/input_tokens", body).body["input_tokens"]


class Opencode:
    program, tool, argument, turns = "opencode", "read", "filePath", "messages"

    def set_up(self, home, project):
        config = json.loads(documented("json"))
        # Its default, which is more than its prompt leaves of the context.
        config["provider"]["draftmesh"]["models"]["local"]["limit"]["output"] = OPENCODE_LIMIT
        (project / "opencode.json").write_text(json.dumps(config))
        return ["opencode", "run", TASK]

    def prompt_tokens(self, mesh, body):
        return fetch(mesh, "/tokenize", body).body["count"]


def steered(agent, body, photo):
    """The tool's only possible argument is the photo. It is called until it has a result."""
    functions = [tool.get("function", tool) for tool in body.get("tools", [])]
    offered = [function for function in functions if function.get("name") == agent.tool]
    for function in offered:
        only = {agent.argument: {"const": str(photo)}}
        function["parameters"] = {"type": "object", "properties": only, "required": [*only]}
    kinds = [turn.get("role") or turn.get("type") for turn in body[agent.turns]]
    if offered and not {"tool", "function_call_output"} & {*kinds}:
        return body | {"tool_choice": {"type": "function", "name": agent.tool}}
    return body | {"tool_choice": "none", "guided_choice": [ANSWER]}


@contextmanager
def proxy(mesh, steer):
    """Gives the list of the requests that it has passed on, each with its reply's status."""
    passed = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = steer(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            reply = fetch(mesh, self.path, body | {"enable_thinking": False})
            passed.append((body, reply.status))
            self.send_response(reply.status)
            self.send_header("content-type", reply.headers["content-type"])
            self.end_headers()
            self.wfile.write(reply.data)

    with ThreadingHTTPServer(("127.0.0.1", PORT), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield passed
        finally:
            server.shutdown()


@pytest.fixture(scope="module", params=["text", "seeing"])
def model(request, tmp_path_factory):
    if any(stats.isup for name, stats in psutil.net_if_stats().items() if name != "lo"):
        pytest.skip("the agents must have only loopback; run make test-agents")
    folder, sees = tmp_path_factory.mktemp(request.param), request.param == "seeing"
    if sees:
        write_seeing(folder, "smolvlm", **SMALL)
    else:
        write_checkpoint(folder, **SMALL)
    flags = [f"--chat-template={AGENT_TEMPLATE}", "--served-model-name=local"]
    with start_mesh(folder, *flags, f"--max-model-len={CONTEXT}") as mesh:
        yield mesh, sees


@pytest.mark.parametrize("agent", [Codex(), Opencode()], ids=lambda agent: agent.program)
def test_an_agent_reads_an_image_and_goes_on(model, agent, tmp_path):
    require_program(agent.program)
    (mesh, sees), home, project = model, tmp_path / "home", tmp_path / "project"
    home.mkdir()
    project.mkdir()
    picture().save(photo := project / "photo.png")
    with proxy(mesh, lambda body: steered(agent, body, photo)) as passed:
        done = subprocess.run(
            agent.set_up(home, project),
            cwd=project,
            env={"HOME": str(home), "PATH": os.environ["PATH"]},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )
    assert (done.returncode, done.stdout.strip()) == (0, ANSWER), done.stderr
    assert {status for _, status in passed} == {200}
    _, last = (body for body, _ in passed if body.get("tools"))  # nothing was retried

    # To a text model, a damaged image is the same note. To one that sees, it is not the image.
    damaged, count = re.subn(r'data:image/\w+;base64,[^"]+', "data:,", json.dumps(last))
    tokens = agent.prompt_tokens(mesh, last)
    assert (count, tokens != agent.prompt_tokens(mesh, json.loads(damaged))) == (1, sees)
    assert agent.program == "codex" or tokens + last["max_tokens"] > CONTEXT

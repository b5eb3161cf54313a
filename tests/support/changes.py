"""Changes a running mesh, and says what a fresh start would answer."""

import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx2

from draftmesh import join
from draftmesh.v1.common_pb2 import Logprobs, Open, Sampling
from support.meshes import eventually
from support.verifiers import Verifier

KEY = "admin-s3cret"


def given(responses):
    """An answer's fingerprint, and its tokens with their logprobs."""
    whole = join(responses)
    logprobs = (entry.logprob for entry in whole.logprobs)
    return whole.system_fingerprint, tuple(zip(whole.token_ids, logprobs, strict=True))


def fresh_start(model, prompt, settings, adapter="", /, **adapters):
    """As `given` has it, from a verifier that is loaded in this process."""
    flags = [f"--lora-modules={name}={path}" for name, path in adapters.items()]
    with tempfile.TemporaryDirectory() as folder:
        verifier = Verifier(model, Path(folder, "pool"), *flags, tokens=256)
        target, sampling = verifier.target, Sampling(top_p=1, repetition_penalty=1, **settings)
        number = [*target.adapters].index(adapter) if adapter else None
        [answer] = verifier.answer(
            [Open(prompt_token_ids=prompt, sampling=sampling)], adapter=number
        )[1]
    scored = tuple((token, Logprobs.FromString(entry).logprob) for token, entry in answer)
    return target.adapters.get(adapter, target.fingerprint), scored


class Admin:
    def __init__(self, url):
        self.url = url
        self._request = partial(
            httpx2.request, headers={"authorization": f"Bearer {KEY}"}, timeout=120, verify=False
        )

    def post(self, path, status=200, **arguments):
        reply = self._request("POST", self.url + path, **arguments)
        assert reply.status_code == status, reply.text
        return reply

    def refusal(self, path, status=400, **body):
        return self.post(path, status, json=body).json()["error"]["message"]

    def update(self, folder):
        return self.post("/update_weights", json={"weight_dir": str(folder)})

    def load(self, name, folder, **more):
        body = {"lora_name": name, "lora_path": str(folder), **more}
        return self.post("/v1/load_lora_adapter", json=body)

    def unload(self, name):
        return self.post("/v1/unload_lora_adapter", json={"lora_name": name})

    def is_paused(self):
        return self._request("GET", f"{self.url}/is_paused").json()["is_paused"]


def _gateway_total(mesh, prefix):
    """From the gateway alone, since a scrape of the mesh would wait for a frozen verifier."""
    socket = mesh.local.supervisor.services["gateway"].options.admin_address.removeprefix("unix:")
    with httpx2.Client(transport=httpx2.HTTPTransport(uds=socket, verify=False)) as admin:
        lines = admin.get("http://gateway/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(prefix))


def open_requests(mesh):
    return _gateway_total(mesh, "draftmesh_open_requests")


def open_answers(mesh):
    """Those that have been prepared and sent to a verifier."""
    return _gateway_total(mesh, "vllm:num_requests_")


def answers_during(ask, changes):
    """All that three clients get, which ask without a break. Each change meets running answers."""
    answers, done = [], threading.Event()

    def keep_asking():
        while not done.is_set():
            answers.append(ask())

    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(keep_asking) for _ in range(3)]
        try:
            for change in changes:
                change()
                count = len(answers) + len(clients) + 1  # so that one began after the change
                eventually(
                    lambda count=count: len(answers) >= count or any(c.done() for c in clients)
                )
        finally:
            done.set()
        for client in clients:
            client.result()
    return set(answers)

"""What `serve` says as it starts, with no terminal."""

import json
import logging
import re
from urllib.request import urlopen

from draftmesh import Client
from draftmesh.runtime.telemetry import status
from support.checkpoints import write_checkpoint
from support.commands import started
from support.hub import serving_hub
from support.meshes import eventually

YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256}


def test_a_start_reports_each_stage_and_every_model_has_its_own_overrides(tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path / "model", intermediate_size=12288)
    plain = {"model": str(folder), "served-model-name": "plain"}
    long = {
        "model": "acme/model",
        "hf-overrides": {"rope_scaling": YARN},
        "tensor-parallel-size": 2,
    }
    flags = ["--drafter=suffix", "--kernels=portable", "--kv-cache-memory-bytes=8MiB"]
    flags.append('--override-generation-config={"max_new_tokens": 3}')
    with serving_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.folders["acme/model"] = folder
        with started("serve", json.dumps(long), json.dumps(plain), *flags) as serve:
            lines = []
            for line in serve.stderr:
                lines += [] if re.search(r", after \d+ s$", line) else [line]
                if "also serving" in line:
                    break
            size, computing = r"[\d.]+ MiB", "with device cpu, portable kernels"
            expected = [
                rf"downloading model.safetensors of acme/model \({size}\)",
                rf"downloading model.safetensors of acme/model: 100% of {size}",
                rf"loading acme/model \({size}\), {folder} \({size}\)",
                rf"serving acme/model on (\S+) \(gRPC\) and (\S+), {computing}, "
                r"a context of 512 tokens and a cache of 8.0 MiB; .*suffix.*/dashboard",
                rf"also serving plain, {computing}, a context of 256 tokens .*suffix.*",
            ]
            found = re.fullmatch("".join(f"draftmesh: {e}\n" for e in expected), "".join(lines))
            assert found, lines
            with Client(found[1]) as client:
                assert client.model_info().fingerprint != client.model_info("plain").fingerprint
            body = b'{"messages": [{"role": "user", "content": "a"}], "ignore_eos": true}'
            answer = json.load(urlopen(f"{found[2]}/v1/chat/completions", body))
            assert answer["usage"]["completion_tokens"] == 3


def test_a_long_wait_is_reported_again_and_again(monkeypatch, caplog):
    monkeypatch.setattr(status, "_REPEAT_SECONDS", 0.01)
    with caplog.at_level(logging.INFO, status.log.name), status.reporting("start", lambda: "half"):
        eventually(lambda: len(caplog.messages) > 2)
    first, *later = caplog.messages
    assert first == "start" and all(re.fullmatch(r"half, after \d+ s", each) for each in later)

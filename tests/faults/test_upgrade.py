import shutil

import grpc
import pytest
from safetensors.torch import load_file, save_file

from support.commands import free_address
from support.meshes import collect, eventually
from support.scraping import scrape
from support.services import Apart


@pytest.mark.slow
def test_a_gateway_moves_to_other_weights_at_a_drain_and_not_at_a_crash(target, tmp_path):
    tuned = shutil.copytree(target, tmp_path / "tuned")
    weights = load_file(target / "model.safetensors")
    weights["model.norm.weight"] += 1
    save_file(weights, tuned / "model.safetensors")
    old, new, old_cache, new_cache = (f"unix:{tmp_path}/{name}" for name in "abcd")
    admin = free_address()
    with Apart(target, tmp_path) as mesh:
        mesh.kvcache(old_cache)
        mesh.kvcache(new_cache)
        verifier = mesh.verifier(old, old_cache)
        mesh.start("verifier", tuned, f"--listen={new}", f"--kvcache-address={new_cache}")
        both = [f"--verifier-address={each}" for each in (old, new)]
        client = mesh.client(mesh.gateway(*both, f"--admin-address={admin}"))

        def replicas(kind):
            return scrape(f"http://{admin}")(f"draftmesh_{kind}_replicas", role="verifier")

        def answers():
            prompts = [[number] * 20 for number in range(5, 11)]
            return [collect(client.generate(p, seed=1, max_tokens=4, logprobs=1)) for p in prompts]

        eventually(lambda: replicas("excluded") == 1, seconds=90)
        before = answers()
        verifier.kill()
        eventually(lambda: replicas("ready") == 0)
        with pytest.raises(grpc.RpcError):
            answers()
        verifier = mesh.verifier(old, old_cache)
        eventually(lambda: replicas("ready") == 1, seconds=90)
        assert answers() == before
        verifier.terminate()
        eventually(lambda: replicas("excluded") == 0)
        assert all(after != each for after, each in zip(answers(), before, strict=True))

import shutil

from safetensors.torch import load_file, save_file

from support.meshes import eventually, start_mesh


def test_serve_restarts_no_verifier_on_replaced_weights(target, tmp_path):
    weights = shutil.copytree(target, tmp_path / "model") / "model.safetensors"
    with start_mesh(weights.parent, "--drafter=none") as mesh:
        before = mesh.ask("Hello", seed=1, max_tokens=8)
        tensors = load_file(target / weights.name)
        tensors["model.norm.weight"] += 1
        save_file(tensors, weights)
        assert mesh.ask("Hello", seed=1, max_tokens=8) == before
        verifier = mesh.processes["verifier"]
        verifier.kill()
        eventually(lambda: mesh.local.supervisor.failure)
        assert f"{weights} has changed since the start" in str(mesh.local.supervisor.failure)
        assert mesh.processes["verifier"] is verifier

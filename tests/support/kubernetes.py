"""Helm, and a real API server with no nodes behind it."""

import json
import secrets
import ssl
import subprocess
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import yaml

from support.certificates import write_certificates
from support.commands import free_port, require_program
from support.meshes import eventually

CHART = Path(__file__).parents[2] / "helm"
EXAMPLES = sorted(path.stem for path in (CHART / "examples").glob("*.yaml"))


class HelmError(Exception):
    pass


def helm(*arguments, values=None):
    """`values` come last, so they win over any file's."""
    require_program("helm")
    command = ["helm", *map(str, arguments), *(["--values=-"] if values else [])]
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    if done.returncode:
        raise HelmError(done.stdout + done.stderr)
    return done.stdout


def by_kind(manifest):
    """Objects by kind, then by name without the release's."""
    objects = {}
    for item in filter(None, yaml.safe_load_all(manifest)):
        objects.setdefault(item["kind"], {})[item["metadata"]["name"].partition("-")[2]] = item
    return objects


def render(example=None, **values):
    """The release `mesh` in the namespace `llm`."""
    files = [f"--values={CHART}/examples/{example}.yaml"] if example else []
    return by_kind(helm("template", "mesh", CHART, "--namespace=llm", *files, values=values))


def selects(labels, pod):
    return labels.items() <= pod["metadata"]["labels"].items()


def fetch(url, body=None, key=None, authority=None):
    """Past any proxy. A refusal is an OSError with its status and its reason."""
    trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if authority:
        trust.load_verify_locations(authority)
    handlers = [urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)]
    headers = {"Content-Type": "application/json"}
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    try:
        with urllib.request.build_opener(*handlers).open(request, timeout=60) as response:
            return response.read().decode()
    except urllib.error.HTTPError as error:
        raise OSError(f"{url}: {error.code} {error.read().decode()}") from None


def answers(url, **access):
    try:
        fetch(url, **access)
    except OSError:
        return False
    return True


@contextmanager
def daemon(log, program, *arguments):
    require_program(program)
    with (
        log.open("w") as file,
        subprocess.Popen([program, *arguments], stdout=file, stderr=file) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


class ApiServer:
    def __init__(self, url, token, authority, config):
        self.url, self.authority = url, authority
        self._token, self._config = token, config
        self._access = {"key": token, "authority": authority}
        cluster = {"server": url, "certificate-authority": str(authority)}
        settings = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        config.touch(0o600)
        config.write_text(json.dumps(settings))

    def helm(self, *arguments, values=None):
        """Never the cluster that the environment names."""
        here = [f"--kubeconfig={self._config}", "--kube-context=test"]
        here += [f"--kube-apiserver={self.url}", f"--kube-token={self._token}"]
        return helm(*arguments, *here, values=values)

    def get(self, path):
        return json.loads(fetch(self.url + path, **self._access))

    def create(self, path, item, dry_run=False):
        """Unlike by default, an unknown field is an error."""
        query = "?fieldValidation=Strict" + ("&dryRun=All" if dry_run else "")
        return json.loads(fetch(self.url + path + query, item, **self._access))

    def answers(self, path):
        return answers(self.url + path, **self._access)


@contextmanager
def start_api_server(folder):
    tls, token = write_certificates(folder, "127.0.0.1"), secrets.token_hex()
    (folder / "tokens").write_text(f"{token},test,test,system:masters\n")
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port = free_port()
    etcd = [
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
    ]
    api = [
        f"--etcd-servers={store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={port}",
        f"--tls-cert-file={tls}/tls.crt",
        f"--tls-private-key-file={tls}/tls.key",
        f"--token-auth-file={folder}/tokens",
        "--authorization-mode=RBAC",
        f"--service-account-key-file={tls}/tls.key",
        f"--service-account-signing-key-file={tls}/tls.key",
        "--service-account-issuer=test",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--endpoint-reconciler-type=none",  # it would refuse a loopback address
        "--disable-admission-plugins=ServiceAccount",  # no controller makes the default one
    ]
    log = folder / "api.log"
    with daemon(folder / "etcd.log", "etcd", *etcd), daemon(log, "kube-apiserver", *api) as process:
        server = ApiServer(f"https://127.0.0.1:{port}", token, tls / "ca.crt", folder / "config")
        eventually(lambda: process.poll() is not None or server.answers("/readyz"), 120)
        assert process.poll() is None, log.read_text()
        yield server

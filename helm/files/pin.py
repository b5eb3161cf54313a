"""Records each branch's commit in the release's ConfigMap, where all its pods read it.

Arguments: the service account's folder, the ConfigMap's path in the API, and the pins as JSON.
"""

import json
import os
import re
import ssl
import sys
from http.client import HTTPSConnection
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, resolve_revision


def call_api(account: Path, method: str, path: str, body: object = None) -> Any:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    trust = ssl.create_default_context(cafile=account / "ca.crt")
    headers = {
        "Authorization": f"Bearer {(account / 'token').read_text()}",
        "Content-Type": "application/merge-patch+json",
    }
    connection = HTTPSConnection(host, int(port), timeout=30, context=trust)
    connection.request(method, path, json.dumps(body) if body else None, headers)
    reply = connection.getresponse()
    if reply.status != 200:
        sys.exit(f"{method} {path} answered {reply.status}: {reply.read().decode()}")
    return json.load(reply)


def commit_of(repository: str, revision: str) -> str:
    try:
        return resolve_revision(repository, revision=revision).resolved
    except (errors.HfHubHTTPError, errors.RevisionResolutionError) as error:
        if constants.HF_HUB_OFFLINE:  # the pods have caches of their own, and never ask the Hub
            return revision
        sys.exit(f"cannot pin {repository}; check the name and model.tokenSecret\n{error}")


def main(account: Path, path: str, pins: dict[str, dict[str, str]]) -> None:
    config_map = call_api(account, "GET", path)
    recorded = config_map.get("data", {})
    commits = {
        key: commit_of(pin["repository"], pin["revision"])
        for key, pin in pins.items()
        if not re.fullmatch("[0-9a-f]{40}", recorded.get(key, ""))
    }
    # The API server refuses this if another Job has written meanwhile, and this one starts again.
    version = {"resourceVersion": config_map["metadata"]["resourceVersion"]}
    call_api(account, "PATCH", path, {"metadata": version, "data": commits})
    print(json.dumps(recorded | commits, indent=2))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3]))

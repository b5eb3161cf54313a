import socket
from signal import SIGHUP, SIGINT, SIGTERM

import pytest

from support.commands import free_port, marked, started
from support.meshes import eventually
from support.web import head


@pytest.mark.parametrize("signals", [(SIGINT, SIGTERM), (SIGTERM, SIGHUP, SIGINT)], ids=str)
def test_signals_in_a_row_end_a_gateway_without_a_traceback(target, tmp_path, signals):
    address, nobody = ("127.0.0.1", free_port()), f"--verifier-address=unix:{tmp_path}/verifier"

    def answers():
        with socket.socket() as client:
            if client.connect_ex(address):
                return False
            client.sendall(head("/health", 0, "GET"))
            return client.recv(12) == b"HTTP/1.1 503"

    with started("gateway", target, f"--http-port={address[1]}", nobody) as gateway:
        eventually(answers, seconds=90)
        with socket.create_connection(address) as upload:
            upload.sendall(head("/v1/completions", 100))
            assert answers()
            for each in signals:
                gateway.send_signal(each)
            _, errors = gateway.communicate(timeout=20)
    assert "Traceback" not in errors and gateway.returncode == 0, errors
    eventually(lambda: not marked(gateway.mark))

"""Only the check runs here: nothing is dialed."""

import socket

import pytest

from draftmesh.runtime.transport.network import Network
from kvcache_svc.lenders import Lenders


def check(address, listen="127.0.0.1:1", pull_from=()):
    return Lenders(Network(), listen, pull_from).check(address)


def test_only_the_given_networks_are_pulled_from():
    assert check("localhost:7") == check("127.0.0.1:7") == "127.0.0.1:7"
    assert check("127.0.0.2:7", pull_from=["127.0.0.2/32"]) == "127.0.0.2:7"
    with pytest.raises(ValueError, match="outside the networks"):
        check("127.0.0.1:7", pull_from=["127.0.0.2/32"])


@pytest.mark.parametrize("address", ["", "127.0.0.1", ":7", "127.0.0.1:70000", "127.0.0.1:x"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(ValueError, match="no address"):
        check(address)


def test_a_service_on_a_socket_pulls_only_from_the_sockets_beside_it(tmp_path):
    (tmp_path / "mesh").mkdir()
    listen = f"unix:{tmp_path}/mesh/own"
    with socket.socket(socket.AF_UNIX) as inside, socket.socket(socket.AF_UNIX) as outside:
        inside.bind(f"{tmp_path}/mesh/peer")
        outside.bind(f"{tmp_path}/other")
        (tmp_path / "mesh/link").symlink_to(tmp_path / "other")
        assert check(f"unix:{tmp_path}/mesh/peer", listen).endswith("/mesh/peer")
        for path in ("other", "mesh/../other", "mesh/link", "mesh/missing"):
            with pytest.raises(ValueError, match="no socket in the folder"):
                check(f"unix:{tmp_path}/{path}", listen)
        with pytest.raises(ValueError, match="no socket in the folder"):
            check(f"unix:{tmp_path}/mesh/peer")
    with pytest.raises(ValueError, match="no address"):
        check("127.0.0.1:7", listen)

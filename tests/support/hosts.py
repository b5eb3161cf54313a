"""Hosts as network namespaces, joined by a bridge in one more. None has a route out."""

import subprocess
from contextlib import ExitStack

from support.commands import require_program, started


def _entering(process):
    return ["nsenter", f"--target={process.pid}", "--user", "--net", "--preserve-credentials"]


def _ip(holder, *lines):
    command = [*_entering(holder), "ip", "-batch", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)


class Host:
    def __init__(self, hosts, holder, number):
        self.address, self._hosts, self._holder = f"10.77.0.{number}", hosts, holder

    def start(self, *arguments):
        process = self._hosts.enter_context(started(*arguments, prefix=_entering(self._holder)))
        self._hosts.callback(process.kill)
        return process

    def unplug(self):
        """Its peers get no reset, as when it loses power."""
        _ip(self._holder, "link set eth0 down")


class Hosts(ExitStack):
    """Needs no root. Files are shared, so a test reaches a host through a Unix socket."""

    def __enter__(self):
        for program in ("unshare", "nsenter", "ip"):
            require_program(program)
        self._switch, self._count = self._hold("unshare", "--user", "--map-root-user", "--net"), 0
        _ip(self._switch, "link add hub type bridge", "link set hub up")
        return self

    def add(self):
        self._count += 1
        holder, port = self._hold(*_entering(self._switch), "unshare", "--net"), f"p{self._count}"
        host = Host(self, holder, self._count)
        _ip(
            self._switch,
            f"link add {port} type veth peer name eth0 netns {holder.pid}",
            f"link set {port} master hub up",
        )
        _ip(holder, f"address add {host.address}/24 dev eth0", "link set eth0 up", "link set lo up")
        return host

    def _hold(self, *command):
        """A process that keeps the namespaces until its input closes."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = self.enter_context(subprocess.Popen([*command, "sh", "-c", "echo; cat"], **pipes))
        assert holder.stdout.readline(), "this machine refuses user or network namespaces"
        return holder

"""Hosts as network namespaces on one bridge. None has a route to anywhere else. It needs root."""

import subprocess
from contextlib import contextmanager
from typing import NamedTuple

# The hub holds the bridge, Redis, MySQL and the test itself.
HUB_ADDRESS = "10.77.0.1"
_NAMES = [f"{kind}{number}" for kind in ("broker", "worker") for number in (1, 2, 3)]


class Host(NamedTuple):
    namespace: str
    address: str

    @property
    def enter(self):
        """Put this before a command to run it on the host."""
        return ["ip", "netns", "exec", self.namespace]

    def firewall(self, script):
        subprocess.run([*self.enter, "nft", "-f", "-"], input=script, text=True, check=True)


def hosts_of(network):
    """The hub, the brokers' hosts and the workers' hosts."""
    hosts = [Host(f"{network}-{name}", f"10.77.0.{11 + at}") for at, name in enumerate(_NAMES)]
    return Host(f"{network}-hub", HUB_ADDRESS), hosts[:3], hosts[3:]


def _ip(line):
    subprocess.run(["ip", *line.split()], check=True)


@contextmanager
def network_named(name):
    """Gives the hub."""
    hub, brokers, workers = hosts_of(name)
    made = []
    try:
        for host in (hub, *brokers, *workers):
            _ip(f"netns add {host.namespace}")
            made.append(host.namespace)
            _ip(f"-n {host.namespace} link set lo up")
            if host is hub:
                _ip(f"-n {hub.namespace} link add eth0 type bridge")
            else:
                port = f"port{len(made)}"
                _ip(f"-n {hub.namespace} link add {port} type veth peer name eth0 netns {host.namespace}")
                _ip(f"-n {hub.namespace} link set {port} master eth0 up")
            _ip(f"-n {host.namespace} address add {host.address}/24 dev eth0")
            _ip(f"-n {host.namespace} link set eth0 up")
        yield hub
    finally:
        for namespace in made:
            _ip(f"netns delete {namespace}")


@contextmanager
def cut(senders, receivers, *, both_ways=True):
    """The receivers drop every packet of the senders, in silence, and perhaps the other way round too."""
    deaf_to = dict.fromkeys(receivers, senders) | (dict.fromkeys(senders, receivers) if both_ways else {})
    for host, others in deaf_to.items():
        addresses = ", ".join(other.address for other in others)
        chain = f"type filter hook input priority 0; ip saddr {{ {addresses} }} drop;"
        host.firewall(f"table ip cut {{\nchain input {{ {chain} }}\n}}\n")
    try:
        yield
    finally:
        for host in deaf_to:
            host.firewall("delete table ip cut\n")

"""Network namespaces. Ray may probe outside addresses, so it runs only where there are none."""

import functools
import subprocess

from tools import skip_unless_in_ci

RAY_OFFLINE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_AUTO_CONNECT": "0"}


@functools.cache
def _unshare():
    for flags in ("-n", "-rn"):  # the second needs no root
        command = ["unshare", flags, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        try:
            if subprocess.run([*command, "true"], capture_output=True).returncode == 0:
                return command
        except FileNotFoundError:
            break
    return None


def loopback_only():
    """What to put before a command."""
    if _unshare() is None:
        skip_unless_in_ci("no network namespace can be made: that takes `unshare -n` and `ip`")
    return _unshare()


class Link:
    """Two hosts, each with a name of its own, and nothing but loopback and a cable to the other."""

    ADDRESSES = ("10.74.0.1", "10.74.0.2")
    NAMES = ("near", "far")

    def __init__(self):
        if loopback_only()[1] != "-n":
            skip_unless_in_ci("joining two network namespaces takes root")
        self._holders = [
            subprocess.Popen(
                [*loopback_only(), "unshare", "--uts", "cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            for _ in self.ADDRESSES
        ]
        for holder in self._holders:  # an echo shows that it is in its namespace
            holder.stdin.write(b"\n")
            holder.stdin.flush()
            holder.stdout.readline()
        self._ip(0, f"link add cable type veth peer name cable netns {self._holders[1].pid}")
        for host, address in enumerate(self.ADDRESSES):
            self._ip(host, f"address add {address}/24 dev cable")
            self._ip(host, "link set cable up")
            subprocess.run([*self.on(host), "hostname", self.NAMES[host]], check=True)

    def on(self, host):
        return ["nsenter", "--net", "--uts", "--target", str(self._holders[host].pid)]

    def set(self, state):
        self._ip(0, f"link set cable {state}")

    def _ip(self, host, words):
        subprocess.run([*self.on(host), "ip", *words.split()], check=True)

    def close(self):
        for holder in self._holders:
            holder.communicate()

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


class Machine:
    """One host of a link, with processes and a disk of its own. Closing it ends all that ran there.

    Its disk is the folder `disk`, which it sees at `mounted`. The rest of the files are shared.
    """

    _SET_UP = 'mount --bind "$1" "$2" && mount --bind "$1/hosts" /etc/hosts && echo && cat; true'

    def __init__(self, link, host, disk, mounted):
        self.disk, self.mounted, self._on = disk, mounted, link.on(host)
        disk.mkdir()
        known = zip(("127.0.0.1", *link.ADDRESSES), ("localhost", *link.NAMES), strict=True)
        # torch looks a peer's name up by its IPv6 form, and waits for seconds if there is none.
        lines = [f"{at} {name}\n::ffff:{at} {name}\n" for at, name in known]
        (disk / "hosts").write_text("".join(lines))
        apart = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        self._holder = subprocess.Popen(
            [*self._on, *apart, "sh", "-c", self._SET_UP, "sh", disk, mounted],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"\n"

    def at(self, folder):
        """What to put before a command, to run it in that folder of the disk."""
        spaces = f"/proc/{self._holder.pid}/ns"
        inside = ["nsenter", f"--mount={spaces}/mnt", f"--pid={spaces}/pid_for_children"]
        return [*self._on, *inside, "env", f"--chdir={self.mounted}/{folder}"]

    def close(self):
        self._holder.communicate()

"""Callers who reach a host with ssh's own tools, through the block that `co ssh-config` prints."""

import os
import subprocess
import sys

from connectonion import address
from support.hosts import co


class SshUser:
    """A caller in a HOME of its own, who has saved the host as `box`. `route` is for `co remote add`."""

    def __init__(self, home, host, *route):
        self.home, self.config = home, home / ".ssh" / "config"
        self.address = address.load_or_create(home / ".co")["address"]
        assert co("remote", "add", "box", host.address, *(route or ("--url", host.url)), home=home).returncode == 0
        self.config.parent.mkdir()
        self.config.write_bytes(co("ssh-config", home=home).stdout)
        assert "\nHost box.co\n" in self.config.read_text()  # or ssh would look for the real box.co
        path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
        self.env = {**os.environ, "HOME": str(home), "PATH": path, "LC_ALL": "C.UTF-8"}
        self.env.pop("SSH_AUTH_SOCK", None)
        self._shared = []

    def argv(self, program, *words):
        """ssh finds its config by the password file and not by HOME, so it is named."""
        return [program, "-F", str(self.config), "-o", "BatchMode=yes", *self._shared, *map(str, words)]

    def run(self, program, *words, input="", cwd=None):
        argv = self.argv(program, *words)
        done = subprocess.run(
            argv, cwd=cwd or self.home, env=self.env, input=input, capture_output=True, text=True, timeout=100
        )
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def sftp(self, *lines, cwd=None):
        """A line that starts with `-` may fail."""
        return self.run("sftp", "-b", "-", "box.co", input="\n".join(lines), cwd=cwd)

    def share(self, socket_path, cwd=None):
        """Carry all later commands over one connection, until the process that this returns is ended."""
        self._shared = ["-o", f"ControlPath={socket_path}"]
        return subprocess.Popen(self.argv("ssh", "-MN", "box.co"), cwd=cwd, env=self.env, stdin=subprocess.DEVNULL)

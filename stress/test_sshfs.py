"""A host's files, mounted by a real sshfs through `co ssh-config`."""

import os
import subprocess

import pytest

from support.hosts import Host, wait_for
from support.ssh import SshUser
from support.trees import contents, plant


@pytest.mark.skipif(not os.access("/dev/fuse", os.R_OK | os.W_OK), reason="this machine has no FUSE")
@pytest.mark.parametrize("role", ["login", "coder"])
def test_everyday_work_on_a_mount(role, tmp_path):
    plant(tmp_path, {"project/README": "hello\n", "project/.env": "TOKEN=canary\n", "mount": None})
    source = plant(tmp_path / "source", {f"d{n % 5}/f {n}": os.urandom(n * 4000) for n in range(60)})
    mount = tmp_path / "mount"
    with Host(tmp_path / "project", tmp_path / "owner", yaml="roles: {login: {permissions: {bash: true}}}\n") as host:
        user = SshUser(tmp_path / "user", host)
        host.co("trust", "add", user.address, "--role", role, "--name", role)
        with subprocess.Popen(["sshfs", "-f", "-F", user.config, "box.co:", mount], env=user.env) as sshfs:
            try:
                wait_for(lambda: os.path.ismount(mount) or sshfs.poll() is not None, "sshfs to mount")
                assert sshfs.poll() is None
                work = f"""
                    cp -r {source} copy && mv copy tree && ls -lR > /dev/null && df . > /dev/null
                    sed -i s/hello/goodbye/ README && echo more >> README && ln -s README link && chmod 600 README
                    mkdir -p x/y && touch x/y/z && rm -r x
                    cat link; stat -c %a README; cat .env || echo refused
                """
                done = subprocess.run(["sh", "-ec", work], cwd=mount, capture_output=True, text=True)
                assert done.stdout == "goodbye\nmore\n600\nrefused\n", done.stderr
                assert contents(mount / "tree") == contents(source)
                seen = user.run("ssh", "box.co", "cat README; ls").stdout
                assert seen == "goodbye\nmore\nREADME\nlink\ntree\n"
            finally:
                sshfs.terminate()  # which unmounts

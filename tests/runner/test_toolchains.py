"""A coder builds real projects with toolchains from outside /usr, on a host that runs under conda-forge's Python."""

import os
import sys
import sysconfig
from pathlib import Path

import pytest

import connectonion
from connectonion.view.toolchains import Toolchains, locating_variables
from support.toolchains import INSTALLED, build_and_test, coders_host

pytestmark = pytest.mark.xdist_group("toolchains")
CONDA = INSTALLED / "quick"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    if not CONDA.exists() and not os.environ.get("CI"):
        pytest.skip("needs micromamba, and then `make setup`")
    env = {"PATH": f"{CONDA}/bin:{Path(sys.executable).parent}:/usr/bin:/bin", "CONDA_PREFIX": str(CONDA)}
    env["PYTHONPATH"] = f"{Path(connectonion.__file__).parents[1]}:{sysconfig.get_path('purelib')}"
    command = [str(CONDA / "bin/python"), "-P", "-m", "connectonion", "host", "--port", "0", "--bind", "127.0.0.1"]
    with coders_host(tmp_path_factory.mktemp("toolchains"), env, command) as host:
        yield host


@pytest.mark.parametrize("name", ["venv", "uv", "conda", "node"])
def test_a_project_builds_and_passes_its_test(host, name):
    build_and_test(host, name)


def test_all_that_a_toolchain_needs_shows_and_none_of_the_owners_data(tmp_path):
    shown = [
        *("jdk/lib/jrt-fs.jar", "jdk/conf/security/java.security", "maven/boot/a.jar", "cmake/share/cmake-4.1/a"),
        *("rustup/settings.toml", ".local/share/mise/installs/node/a", ".tool-versions"),
    ]
    hidden = ["maven/conf/settings.xml", ".local/share/atuin/a", "cmake/share/notes/a", "cargo/credentials.toml"]
    programs = ["jdk/bin/java", "maven/bin/mvn", "cmake/bin/cmake", ".local/bin/atuin"]
    for name in (*shown, *hidden, *programs, ".config/mise/config.toml"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text('[env]\nTOKEN = "CANARY"\n[tools]\nnode = "22"\ngo = {version = "1.24"}\n')
    names = {"RUSTUP_HOME": "rustup", "CARGO_HOME": "cargo", "MAVEN_HOME": "maven", "GOROOT": "."}
    variables = locating_variables({name: str(tmp_path / folder) for name, folder in names.items()})
    found = Toolchains([str((tmp_path / each).parent) for each in programs], variables, str(tmp_path), lambda _: False)
    assert [name for name in shown + hidden if any(map((tmp_path / name).is_relative_to, found.folders))] == shown
    assert "CARGO_HOME" not in variables
    assert found.mise_settings() == b'[tools]\n"node" = "22"\n"go" = "1.24"\n'

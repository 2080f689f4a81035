"""Finding Chromium. The snaps are stand-ins, laid out as snapd and Ubuntu's transitional package lay them out."""

import platform

import pytest

from connectonion.browser.installed import find_program
from connectonion.core.errors import UserError


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(name, script=""):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}")
        (tmp_path / name).chmod(0o755)
        return str(tmp_path / name)

    return install


def test_a_snap_is_named_with_its_fix(install, tmp_path, monkeypatch):
    wrapper = install("chromium-browser", 'exec /snap/bin/chromium "$@"')
    with pytest.raises(UserError, match=r"chromium-browser is a snap.*CO_BROWSER_PROFILE_DIR"):
        find_program()
    (tmp_path / "chromium").symlink_to(install("snap"))
    with pytest.raises(UserError, match="chromium is a snap"):
        find_program()
    monkeypatch.setenv("CO_BROWSER_PROFILE_DIR", str(tmp_path))
    assert find_program() == str(tmp_path / "chromium")
    install("chromium-browser")
    assert find_program() == wrapper  # which is no longer a snap, and so comes first


@pytest.mark.parametrize(("system", "advice"), [("ubuntu", r"\.deb"), ("debian", "apt install chromium")])
def test_ubuntu_is_not_told_to_install_the_snap(install, monkeypatch, system, advice):
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: {"ID": system})
    with pytest.raises(UserError, match=advice):
        find_program()

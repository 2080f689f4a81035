"""How the daemon starts and ends."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

from browser.browsing import Browser, Site
from support.hosts import Host, descendants, is_alive, wait_for


def processes(browser):
    status = browser.json("status")
    return [status["pid"], *descendants(status["pid"])]


def wait_until_dead(pids):
    wait_for(lambda: not any(map(is_alive, pids)), "the daemon and Chromium to end")


def test_without_a_daemon_nothing_starts(fresh):
    assert "go_to" in fresh.fails(3, "click", "x")
    fresh.fails(3, "-t", "other", "go_to", "localhost")
    assert "model" in fresh.fails(5, "buy some milk")
    assert fresh.json("status") == {"running": False, "tabs": []}
    assert fresh("close") == "Browser closed."
    assert "take_screenshot" in fresh("help") and "go_to" not in fresh("help", "screenshot")
    assert not (fresh.home / ".co" / "browser.log").exists()


def test_racing_starts_elect_one_daemon_and_a_login_outlives_it(fresh, site):
    racers = [fresh.start("tab", "open") for _ in range(20)]
    assert len({racer.communicate()[0] for racer in racers}) == 20
    assert len(fresh.json("tab", "ls")) == 21
    assert (fresh.home / ".co" / "browser.log").read_text().count("listening") == 1
    fresh("batch", f"go_to {site.url}/login", "fill Email ada", "fill Password hunter2", "keyboard_press Enter")
    assert fresh("get_text") == "Cookies: user=ada"
    pids = processes(fresh)
    assert fresh("close") == "Browser closed."
    wait_until_dead(pids)
    assert fresh("batch", f"go_to {site.url}/me", "get_text").endswith("Cookies: user=ada")


def test_it_is_private_and_opens_no_port(daemon):
    folder = daemon.home / ".co"
    modes = [(folder / name).stat().st_mode & 0o777 for name in ("browser", "browser/daemon.sock", "browser_profile")]
    assert modes == [0o700, 0o600, 0o700]
    tables = [line.split() for name in ("tcp", "tcp6") for line in Path(f"/proc/net/{name}").read_text().splitlines()]
    listening = {f"socket:[{row[9]}]" for row in tables if row[3] == "0A"}
    held = {
        os.path.basename(os.path.realpath(fd)) for pid in processes(daemon) for fd in Path(f"/proc/{pid}/fd").glob("*")
    }
    assert any(name.startswith("socket:") for name in held) and not held & listening
    assert ("off" in daemon.json("status")["sandbox"]) == (os.geteuid() == 0)
    assert "runs headless" in daemon.run("open_browser", env={"DISPLAY": ":9"}).err


def test_it_recovers_from_being_killed_frozen_or_losing_chromium(fresh):
    fresh("go_to", "about:blank")
    pids = processes(fresh)
    os.kill(pids[0], signal.SIGKILL)
    fresh("go_to", "about:blank")
    wait_until_dead(pids)

    pids = processes(fresh)
    os.kill(fresh.json("status")["chromium_pid"], signal.SIGKILL)
    wait_until_dead(pids)
    fresh.fails(3, "get_text")

    fresh("open_browser")
    pids = processes(fresh)
    os.kill(pids[0], signal.SIGSTOP)
    assert fresh("close") == "Browser closed."
    wait_until_dead(pids)


def test_a_hosts_kept_connection_gives_way_to_a_new_daemon(fresh, tmp_path):
    def load():
        assert connection.call("bash", command=f"co browser go_to {site.url}/me").ok
        return fresh.json("status")["pid"]

    (tmp_path / "project").mkdir()
    with Site() as site, Host(tmp_path / "project", fresh.home, "--trust", "open", yaml="trust: careful\n") as host:
        connection = host.connect()
        first = load()
        assert connection.call("bash", command="co browser close").ok
        second = load()
        os.kill(second, signal.SIGKILL)
        assert len({first, second, load()}) == 3


def test_a_proxy_gets_the_pages_requests_and_no_others(private_home, site):
    with Browser(private_home, env={"BROWSER_PROXY": site.url}) as browser:
        assert "Cookies" in browser("batch", "go_to localhost:9999/me", "wait_for_idle", "get_text")
    assert {hit.partition("/")[0] for hit in site.hits} == {"localhost:9999"}


def test_it_ends_when_idle_even_under_a_long_home(tmp_path):
    home = tmp_path / ("long" * 30)
    home.mkdir()
    with Browser(home, env={"CO_BROWSER_IDLE": "1"}) as browser:
        status = json.loads(browser("batch", "tab open", "status", "--json").splitlines()[1])
        wait_until_dead([status["pid"]])


def test_a_failed_start_says_why_and_leaves_nothing(fresh, tmp_path):
    assert "install" in fresh.fails(1, "go_to", "about:blank", env={"CO_BROWSER_PATH": "/no/chromium"})
    assert "did not start" in fresh.fails(1, "open_browser", env={"CO_BROWSER_PATH": "/bin/false"})
    for length in (70, 110):  # too long for Chromium's own socket, and for ours
        (folder := tmp_path / ("t" * max(1, length - len(str(tmp_path))))).mkdir()
        assert "TMPDIR" in fresh.fails(1, "--headless", "open_browser", env={"TMPDIR": str(folder)})
    assert not fresh.json("status")["running"]


def test_a_daemon_of_another_version_is_named(private_home):
    path = str(private_home / "s")
    with socket.create_server(path, family=socket.AF_UNIX) as old:

        def greet():
            with old.accept()[0] as connection:
                connection.sendall(b'{"version": "0.0.1", "pid": 0}\n')

        threading.Thread(target=greet, daemon=True).start()
        error = Browser(private_home, env={"CO_BROWSER_SOCK": path}).fails(1, "get_text")
    assert "0.0.1" in error and "co browser close" in error


def test_a_socket_that_others_could_replace_is_refused(private_home):
    private_home.chmod(0o777)
    assert "private folder" in Browser(private_home, env={"CO_BROWSER_SOCK": f"{private_home}/s"}).fails(
        1, "open_browser"
    )


def test_stopping_a_systemd_service_keeps_the_session_cookies(fresh, site):
    fresh("batch", f"go_to {site.url}/login", "fill Email ada", "fill Password hunter2", "keyboard_press Enter")
    pid = fresh.json("status")["pid"]
    subprocess.run([sys.executable, "-m", "connectonion.cli.service"], check=True, timeout=60)  # the unit's ExecStop
    wait_until_dead([pid])
    assert fresh("batch", f"go_to {site.url}/me", "get_text").endswith("Cookies: user=ada")

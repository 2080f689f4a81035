"""Someone who types in a page's examples, in a small project whose host is saved as `box`."""

import json
import os
import re
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path

from connectonion.cli.main import parser_of
from connectonion.config.parse import parse_settings
from connectonion.trust import levels
from e2e.docs import pages
from support.hosts import Host, wait_for

FILES = {"fruit.txt": "pear\napple\npear\n", "docs/guide.md": "# Guide\n", "VERSION": "1.4\n"}
YAML = "name: box\nbind: 127.0.0.1\nport: 0\nmodel: scripted\npermissions:\n  extract_data: true\n"

_SERVES = re.compile(r"^(co host|co relay|host\()", re.MULTILINE)
_OUTSIDE = re.compile(r"://(?!127\.0\.0\.1:)|\b\w+\.(com|org|net|example)\b|\b(?!127\.)\d+(\.\d+){3}\b")
_KEY = r"(?:0x|cokey1_)[0-9a-f]+(?:\.\.\.)?"
_VARIES = r"\d{4}-\d\d-\d\d[ T][\d:.]+|\b\d+ ms\b|0x[0-9a-f.]+"


class Reader(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.stand_ins = {}  # what a page says -> what there is here
        self.env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        for name in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER_PROXY"):
            self.env.pop(name, None)
        self.places = {}  # a machine's name -> its working folder and its home folder
        self.start_nginx = None  # a scene sets this, for a page that has nginx's settings
        self.adds_settings = False  # and this, for one whose YAML is to be added to box's host.yaml
        self._serving = None

    def start_box(self, **options):
        self.box = self.start_host("box", "0x3d40...", "ws://10.0.0.5:8000", **options)
        self.places[""] = self.places["box"]
        self.shell("git init -q && co remote add box 0x3d40... --url ws://10.0.0.5:8000")
        return self.box

    def start_host(self, name, address, url, *, own_home=False, **options):
        """Its owner is the reader, unless it has a home of its own, in which the project is `~/app`."""
        project, home = self.folder / name, os.environ["HOME"]
        if own_home:
            project, home = project / "app", project
        write_files(project, FILES)
        self.places[name] = project, home
        host = self.enter_context(Host(project, home, yaml=YAML, env=self.env | {"HOME": str(home)}, **options))
        self.stand_ins |= {address: host.address, url: host.url}
        return host

    def follow(self, block):
        match block.language:
            case "console":
                for step in pages.transcript(block.text):
                    self._type(step)
            case "sh":
                for machine in pages.machines(block.text):
                    self.shell(block.text, machine)
            case "python":
                self._run([sys.executable, "-W", "error", "-c"], pages.Step("", block.text))
            case "nginx":
                self.start_nginx(self._here(block.text))
            case "yaml":
                assert parse_settings(block.text.encode(), "host.yaml").warnings == ()
                if self.adds_settings:
                    self.box.write_yaml(YAML + self._here(block.text))
            case "markdown":
                assert levels.load(block.text, str(self.folder)).level == "careful"
            case "json":
                for server in json.loads(block.text)["mcpServers"].values():
                    parse(server["args"])
            case "toml":
                for server in tomllib.loads(block.text)["mcp_servers"].values():
                    parse(server["args"])
            case language:
                assert language in ("text", "ini"), f"nothing runs a {language!r} block"

    def shell(self, text, machine=""):
        return self._type(pages.Step(machine, text))

    def _type(self, step):
        _, text, shown, _ = step
        printed = self._run(["bash", "-euo", "pipefail", "-c"], step)
        if token := re.search(r"co1_\S+", printed):
            self.stand_ins["co1_sjVPGZ..."] = token[0]
        for written, real in zip(re.findall(_KEY, shown), re.findall(_KEY, printed), strict=False):
            self.stand_ins.setdefault(written, real)  # a page may go on to use a key that it has just made
        if shown:
            in_any_order = " @" in text and "--fold" not in text
            assert _steady(printed, in_any_order) == _steady(self._here(shown), in_any_order), f"{text}\n{printed}"
        return printed

    def _run(self, interpreter, step):
        text = on_loopback(self._here(step.command))
        cwd, home = self.places.get(step.machine, [self.folder / step.machine] * 2)
        cwd.mkdir(exist_ok=True)
        env = self.env | {"HOME": str(home)}
        place = {"cwd": cwd, "env": env, "stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT}
        if _SERVES.search(text):
            assert step.machine in ("", "box") or text.startswith("co relay"), "only box's host.yaml binds loopback"
            return self._serve(interpreter, text, place)
        done = subprocess.run([*interpreter, text], stdout=subprocess.PIPE, text=True, timeout=100, **place)
        assert done.returncode == step.exit_code, f"{text}\n{done.stdout}"
        return done.stdout

    def _serve(self, interpreter, text, place):
        """It runs on until the page ends. A host takes over from the one before it."""
        is_relay = text.startswith("co relay")
        if not is_relay:
            self.box.stop()
            _end(self._serving)
        log = self.folder / f"{os.urandom(4).hex()}.log"
        with open(log, "w") as output:
            process = subprocess.Popen([*interpreter, re.sub("^co ", "exec co ", text)], stdout=output, **place)
        self.callback(_end, process)
        ready = "listening on" if is_relay else "Try it:"
        wait_for(lambda: ready in log.read_text() or process.poll() is not None, text, 60)
        assert process.poll() is None, log.read_text()
        if is_relay:
            relay = re.search(r"ws://(\S+)", log.read_text())[1]
            self.stand_ins |= {"ws://203.0.113.7:8800": f"ws://{relay}", "http://127.0.0.1:8800": f"http://{relay}"}
        else:
            self._serving = process
        return log.read_text()

    def _here(self, text):
        for written, real in self.stand_ins.items():
            text = text.replace(written, real)
        return text


def write_files(folder, files):
    """One that starts with `#!` can be run."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        if text.startswith("#!"):
            (folder / name).chmod(0o755)


def on_loopback(text):
    """A relay is told to listen there, as a host is by the project's host.yaml. Whatever could leave it is refused."""
    text = text.replace("co relay --bind 127.0.0.1", "co relay")
    assert not _OUTSIDE.search(text), f"give the outside host a stand-in: {text}"
    assert not re.search(r"--bind|bind=|^\w* *co host.*--port", text), f"this would choose where to listen: {text}"
    return re.sub(r"\bco relay\b( --port \d+)?", "co relay --bind 127.0.0.1 --port 0", text)


def parse(words):
    parser_of(words[0]).parse_args(words[1:])


def _steady(output, in_any_order):
    """The lines, less their times, addresses and padding."""
    lines = [" ".join(line.split()) for line in re.sub(_VARIES, "*", output).splitlines()]
    return sorted(lines) if in_any_order else lines


def _end(process):
    if process:
        process.terminate()
        process.wait(30)

"""Someone who types in a page's examples, in a small project whose host is saved as `box`."""

import json
import os
import re
import subprocess
import sys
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
_VARIES = r"\d{4}-\d\d-\d\d[ T][\d:.]+|\b\d+ ms\b|0x[0-9a-f.]+"


class Reader(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.stand_ins = {}  # what a page says -> what there is here
        self.env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        for name in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER_PROXY"):
            self.env.pop(name, None)
        self._serving = None

    def start_box(self, **options):
        self.box = self.start_host("box", "0x3d40...", "ws://10.0.0.5:8000", **options)
        self.shell("git init -q && co remote add box 0x3d40... --url ws://10.0.0.5:8000")
        return self.box

    def start_host(self, name, address, url, **options):
        for file, text in FILES.items():
            (self.folder / name / file).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name / file).write_text(text)
        host = self.enter_context(Host(self.folder / name, os.environ["HOME"], yaml=YAML, env=self.env, **options))
        self.stand_ins |= {address: host.address, url: host.url}
        return host

    def follow(self, block):
        match block.language:
            case "console":
                for machine, command, shown in pages.transcript(block.text):
                    self.shell(command, shown, machine)
            case "sh":
                self.shell(block.text)
            case "python":
                self._run([sys.executable, "-W", "error", "-c"], block.text)
            case "yaml":
                assert parse_settings(block.text.encode(), "host.yaml").warnings == ()
            case "markdown":
                assert levels.load(block.text, str(self.folder)).level == "careful"
            case "json":
                for server in json.loads(block.text)["mcpServers"].values():
                    parse(server["args"])
            case language:
                assert language in ("text", "ini"), f"nothing runs a {language!r} block"

    def shell(self, text, shown="", machine=""):
        printed = self._run(["bash", "-euo", "pipefail", "-c"], text, machine, shown)
        if token := re.search(r"co1_\S+", printed):
            self.stand_ins["co1_sjVPGZ..."] = token[0]
        if shown:
            in_any_order = " @" in text and "--fold" not in text
            assert _steady(printed, in_any_order) == _steady(self._here(shown), in_any_order), f"{text}\n{printed}"

    def _run(self, interpreter, text, machine="", shown=""):
        text = on_loopback(self._here(text))
        place = {"cwd": self.box.project, "env": self.env, "stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT}
        if machine not in ("", "box"):
            (self.folder / machine).mkdir(exist_ok=True)
            place |= {"cwd": self.folder / machine, "env": {**self.env, "HOME": str(self.folder / machine)}}
        if _SERVES.search(text):
            assert machine in ("", "box") or text.startswith("co relay"), "only box's host.yaml binds loopback"
            return self._serve(interpreter, text, place)
        done = subprocess.run([*interpreter, text], stdout=subprocess.PIPE, text=True, timeout=100, **place)
        assert (done.returncode != 0) == bool(re.search("^blocked:|FAILED", shown, re.MULTILINE)), text + done.stdout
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
            self.stand_ins["ws://203.0.113.7:8800"] = re.search(r"ws://\S+", log.read_text())[0]
        else:
            self._serving = process
        return log.read_text()

    def _here(self, text):
        for written, real in self.stand_ins.items():
            text = text.replace(written, real)
        return text


def on_loopback(text):
    """A relay is told to listen there, as a host is by the project's host.yaml. Whatever could leave it is refused."""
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

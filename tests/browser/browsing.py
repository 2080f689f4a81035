"""A site on loopback, and `co browser` to drive it with."""

import json
import os
import struct
import subprocess
import threading
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from mimetypes import guess_type
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from support.hosts import CO, co, wait_for

PAGES = Path(__file__).with_name("pages")
SAYS = "<p id=said></p><script>const say = text => said.append(text + ';')</script>"
LOGIN = """<form method=post action=/login><label>Email <input name=user></label>
<label>Password <input name=password type=password></label><button>Sign in</button></form>"""


class Site(ThreadingHTTPServer):
    """`url` and `other` are the same server under two host names. `hits` has each request's host and path."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.other = (f"http://{host}:{self.server_port}" for host in ("127.0.0.1", "localhost"))
        self.pages, self.hits, self.ending = {"/login": (LOGIN, "text/html")}, [], threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.ending.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A browser hangs up whenever it likes."""

    def page(self, body, kind="text/html", base=None):
        path = f"/page/{len(self.pages)}"
        self.pages[path] = (f"<!doctype html>{body}" if kind == "text/html" else body, kind)
        return (base or self.url) + path

    def case(self, name):
        """The URL of a file in pages/."""
        self.pages |= {f"/{path.name}": (path.read_bytes(), guess_type(path)[0]) for path in PAGES.iterdir()}
        return f"{self.url}/{name}.html"

    def saw(self, path):
        return any(hit.endswith(path) for hit in self.hits)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, body="", status=200, kind="text/html", **headers):
        self.send_response(status)
        for name, value in {"Content-Type": f"{kind}; charset=utf-8", **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        data = body if isinstance(body, bytes) else body.encode()
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        if form.get("password") != ["hunter2"]:
            return self.answer("Wrong password", 403)
        return self.answer(status=303, Location="/me", Set_Cookie=f"user={form['user'][0]}; HttpOnly")

    def do_GET(self):
        url = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        self.server.hits.append(f"{self.headers['Host']}{url.path}")
        self.server.ending.wait(float(query.get("delay", 0)))
        if url.path in self.server.pages:
            body, kind = self.server.pages[url.path]
            return self.answer(body, kind=kind)
        if url.path == "/me":
            return self.answer(f"<h1>Cookies: {self.headers.get('Cookie', 'none')}</h1>")
        if url.path == "/sandboxed":
            return self.answer("<input type=checkbox aria-label=Agree>", Content_Security_Policy="sandbox")
        if url.path == "/redirect":
            return self.answer(status=302, Location=query["to"])
        if url.path == "/empty":
            return self.answer(status=int(query["status"]), WWW_Authenticate="Basic realm=x")
        if url.path == "/file":
            return self.answer("a,b\n", kind="text/csv", Content_Disposition='attachment; filename="report.csv"')
        return self.answer("<h1>Not here</h1>", int(query.get("status", 404)))


class Browser:
    """`browser(*words)` insists on exit 0 and gives stdout; `run` gives the whole process."""

    def __init__(self, home, *options, env=None):
        self.home, self.options, self.env = home, options, env or {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        assert co("browser", "close", home=self.home, env=self.env).out == "Browser closed.\n"
        with suppress(FileNotFoundError):
            log = (self.home / ".co" / "browser.log").read_text()
            assert "Traceback" not in log, log

    def __call__(self, *words, **options):
        done = self.run(*words, **options)
        assert done.returncode == 0, done.err
        return done.out.removesuffix("\n")

    def run(self, *words, env=None, **options):
        return co("browser", *self.options, *words, home=self.home, env={**self.env, **(env or {})}, **options)

    def fails(self, code, *words, **options):
        done = self.run(*words, **options)
        assert done.returncode == code, done.out + done.err
        return done.err

    def json(self, *words):
        return json.loads(self(*words, "--json"))

    def start(self, *words):
        env = {**os.environ, "HOME": str(self.home), **self.env}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([CO, "browser", *self.options, *words], env=env, cwd=self.home, text=True, **pipes)

    def on(self, tab, *options):
        return Browser(self.home, "-t", tab, *options, env=self.env)

    def row(self, tab):
        return next(row for row in self.json("tab", "ls") if row["tab"] == tab)

    def wait_until_busy(self, tab, commands=1):
        wait_for(lambda: len(self.row(tab)["active_requests"]) == commands, f"{commands} commands on {tab}")


def png_size(png):
    assert png.startswith(b"\x89PNG\r\n\x1a\n")
    return struct.unpack(">II", png[16:24])


def first_pixel(png):
    """No filter changes the first pixel of the first row."""
    data, position = b"", 8
    while position < len(png):
        length, kind = struct.unpack(">I4s", png[position : position + 8])
        data += png[position + 8 : position + 8 + length] if kind == b"IDAT" else b""
        position += length + 12
    return tuple(zlib.decompress(data)[1:4])

"""Web servers on loopback for a sandbox to reach, and a company's proxy that knows them by name."""

import base64
import gzip
import json
import os
import select
import socket
import ssl
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile
from socketserver import StreamRequestHandler, ThreadingTCPServer
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

NAMES = "subjectAltName=IP:127.0.0.1,DNS:api.test,DNS:other.test,DNS:localhost"


def certificate(folder, name):
    """A self-signed certificate for 127.0.0.1 and a few names. Its key is beside it."""
    path = folder / f"{name}.crt"
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", path.with_suffix(".key")]
    request = ["openssl", "req", "-x509", *key, "-subj", f"/CN={name}", "-addext", NAMES, "-out", path]
    subprocess.run(request, check=True, capture_output=True)
    return path


def with_tls(listener, certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_suffix(".key"))
    return context.wrap_socket(listener, server_side=True, do_handshake_on_connect=False)


class Seen(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def login(self):
        """The `Authorization` header, with a Basic login decoded."""
        scheme, _, rest = self.headers.get("authorization", "").partition(" ")
        return base64.b64decode(rest).decode() if scheme == "Basic" else f"{scheme} {rest}".strip()


class _Running:
    daemon_threads = True

    def __enter__(self):
        self.port = self.server_address[1]
        self.authority = f"127.0.0.1:{self.port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # clients hang up, and refuse certificates, on purpose


class Site(_Running, ThreadingHTTPServer):
    """Records each request. Below /files and /git it serves `folder`, to whoever logs in with `token`."""

    def __init__(self, certificate=None, folder=None, token=None):
        ThreadingTCPServer.__init__(self, ("127.0.0.1", 0), _Page, bind_and_activate=False)
        ThreadingTCPServer.server_bind(self)  # HTTPServer's own would look the address up
        self.server_activate()
        self.folder, self.token, self.seen = folder, token, []
        if certificate:
            self.socket = with_tls(self.socket, certificate)


class _Page(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.seen.append(seen := Seen(self.command, self.path, headers, self._body()))
        url = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        _, section, *rest = url.path.split("/", 2)
        if section == "echo":
            self._echo(seen, query)
        elif section == "redirect":
            self._reply(302, b"", Location=query["to"])
        elif section == "large":
            self._reply(200, b"0123456789abcdef" * (int(query["size"]) // 16))
        elif self.server.token and self.server.token not in seen.login + headers.get("x-api-key", ""):
            self._reply(401, b"who are you?\n", **{"WWW-Authenticate": 'Basic realm="site"'})
        elif section == "git":
            self._git(seen, url)
        elif section == "files" and (file := self.server.folder / rest[0]).is_dir():
            links = "".join(f'<a href="{name}">{name}</a>' for name in os.listdir(file))
            self._reply(200, links.encode(), **{"Content-Type": "text/html"})
        elif section == "files":
            self._reply(*((200, file.read_bytes()) if file.exists() else (404, b"")))
        else:
            self._reply(200, b"welcome\n")

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET

    def _body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        pieces = []
        while size := int(self.rfile.readline(), 16):
            pieces.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(pieces)

    def _echo(self, seen, query):
        """Repeat the login in the status line, a header and the body, which is sent in the way that `as` names."""
        body = json.dumps({"login": seen.login, "headers": seen.headers}).encode()
        way, more = query.get("as"), {"X-Login": seen.headers.get("authorization", ""), "reason": seen.login}
        if way in ("gzip", "br"):
            self._reply(200, gzip.compress(body), **more, **{"Content-Encoding": way})
        elif way == "pieces":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
            for start in range(0, len(body), 7):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(piece := body[start : start + 7]), piece))
            self.wfile.write(f"0\r\nX-Login: {seen.login}\r\n\r\n".encode())
        elif way == "broken":
            self.wfile.write(f"{seen.login}\r\n\r\n".encode())
        else:
            self._reply(200, b" " * (3 << 20) + body if way == "large" else body, **more)

    def _git(self, seen, url):
        env = {"PATH": os.environ["PATH"], "GIT_PROJECT_ROOT": str(self.server.folder), "GIT_HTTP_EXPORT_ALL": "1"}
        env |= {"REQUEST_METHOD": seen.method, "PATH_INFO": url.path[4:], "QUERY_STRING": url.query}
        env |= {"REMOTE_USER": "me", "CONTENT_TYPE": seen.headers.get("content-type", "")}
        output = subprocess.run(["git", "http-backend"], input=seen.body, env=env, capture_output=True).stdout
        head, _, body = output.partition(b"\r\n\r\n")
        self._reply(200, body, **dict(line.split(": ", 1) for line in head.decode().split("\r\n")))

    def _reply(self, status, body, reason=None, **headers):
        self.send_response(status, reason)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


class CompanyProxy(_Running, ThreadingTCPServer):
    """Takes each `name:port` in `sites` to that Site, for clients who log in. It looks no name up."""

    LOGIN = "clerk:CANARY-company"

    def __init__(self, sites):
        super().__init__(("127.0.0.1", 0), _Passing)
        self.sites, self.asked = sites, []


class _Passing(StreamRequestHandler):
    rbufsize = 0

    def handle(self):
        first, *headers = takewhile(bytes.strip, self.rfile)
        method, target, _ = first.decode().split()
        self.server.asked.append(f"{method} {target}")
        site = self.server.sites.get(target if method == "CONNECT" else f"{urlsplit(target).hostname}:80")
        login = b"Proxy-Authorization: Basic " + base64.b64encode(self.server.LOGIN.encode()) + b"\r\n"
        if login not in headers or not site:
            self.wfile.write(b"HTTP/1.1 403 Not for you\r\nContent-Length: 0\r\n\r\n")
            return
        with socket.create_connection(("127.0.0.1", site.port)) as server, suppress(OSError):
            if method == "CONNECT":
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                server.sendall(b"".join([first, *(line for line in headers if line != login), b"\r\n"]))
            other = {server: self.request, self.request: server}
            while data := (source := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[source].sendall(data)

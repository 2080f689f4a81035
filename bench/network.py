"""A download from inside a sandbox through its proxy, beside the same download made directly."""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

from bench.contenders import running
from bench.measure import Figure, check, compare, interleave
from connectonion import address
from support.hosts import Host
from support.relays import free_port
from support.websites import certificate

_BYTES = 512 << 20
_NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off; sendfile on;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {{
        listen 127.0.0.1:{plain}; listen 127.0.0.1:{secure} ssl; listen 127.0.0.1:{guarded} ssl; root .;
        ssl_certificate site.crt; ssl_certificate_key site.key;
    }}
}}
"""


def download(folder: Path) -> Iterator[Figure]:
    """On loopback the direct download is bound by the processor alone, which is the hardest case for a proxy."""
    (site := folder / "network-site").mkdir()
    with open(site / "file", "wb") as file:
        for _ in range(_BYTES >> 20):
            file.write(bytes(range(256)) * 4096)
    ports = {name: free_port() for name in ("plain", "secure", "guarded")}
    (site / "nginx.conf").write_text(_NGINX.format(**ports))
    role = {"network": [f"127.0.0.1:{ports[name]}" for name in ("plain", "secure")]}
    role["credentials"] = {"TOKEN": {"hosts": [f"127.0.0.1:{ports['guarded']}"], "from_env": "REAL_TOKEN"}}
    env = {"REAL_TOKEN": "0123456789abcdefghij", "SSL_CERT_FILE": str(certificate(site, "site"))}
    host = Host(folder / "network", folder / "home", yaml=json.dumps({"roles": {"reader": role}}), env=env)
    with host, running(["/usr/sbin/nginx", "-e", "stderr", "-p", site, "-c", "nginx.conf"], ports["plain"]):
        keys = address.generate()
        host.co("trust", "add", keys["address"], "--role", "reader").check_returncode()
        remote = host.connect(keys=keys)
        for work, scheme, name, goal in (
            ("HTTPS download in a sandbox", "https", "secure", 0.7),
            ("HTTP download in a sandbox", "http", "plain", 0.7),
            ("HTTPS download with a credential", "https", "guarded", None),
        ):
            line = "curl -sk -o /dev/null -w '%{size_download} %{time_total}' -H \"Authorization: Bearer $TOKEN\""
            line += f" {scheme}://127.0.0.1:{ports[name]}/file"
            samplers = {
                "ours": lambda line=line: _speed(remote.call("bash", command=line).text),
                "direct": lambda line=line: _speed(subprocess.getoutput(f"{line} --noproxy '*'")),
            }
            yield from compare(work, "MB/s", interleave(samplers, 5), {"direct": goal} if goal else {})


def _speed(said: str) -> list[float]:
    size, _, seconds = said.partition(" ")
    check(size, str(_BYTES))
    return [_BYTES / 1e6 / float(seconds)]

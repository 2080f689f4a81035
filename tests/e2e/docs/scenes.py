"""What a page takes for granted, beyond a host named `box`."""

import json
import re
import shutil
import subprocess

from browser.browsing import Browser, Site
from connectonion import address
from e2e.docs.reader import FILES, write_files
from support.hosts import CO, wait_for
from support.models import ModelServer
from support.ports import Server, web_page
from support.relays import NatsProcess, free_port

SLOW_TOOL = """
import time
from connectonion import Agent, host

def extract_data(page: int):
    time.sleep(600)

host(Agent("box", tools=[extract_data]), port=PORT, bind="127.0.0.1")
"""


def plain(reader):
    reader.start_box()


def with_alice(reader, **options):
    box, alice = reader.start_box(**options), address.load_or_create(reader.folder / "alice" / ".co")
    box.co("trust", "add", alice["address"], "--name", "alice")
    return box, alice


def _in_background(reader, *words, **env):
    process = reader.enter_context(subprocess.Popen([CO, *words], env=reader.env | env))
    reader.callback(process.terminate)


def _put_on_path(reader, programs):
    write_files(reader.folder / "bin", programs)
    reader.env["PATH"] = f"{reader.folder / 'bin'}:{reader.env['PATH']}"


def approvals(reader):
    box, _ = with_alice(reader)
    alice = str(reader.folder / "alice")
    _in_background(reader, "call", "--ask", "--url", box.url, box.address, "git fetch", HOME=alice)
    [request] = wait_for(lambda: json.loads(box.co("approvals", "--json").out))
    reader.stand_ins["3f9a01bc"] = request["id"]


def audit(reader):
    box, alice = with_alice(reader, script=SLOW_TOOL)
    for command in ("git status", "git push"):
        box.connect(keys=alice).call("bash", command=command)
    _in_background(reader, "call", "--tool", "extract_data", "box", "page=2")
    wait_for(lambda: len(box.audit()) == 3)


def browser(reader):
    site = reader.enter_context(Site())
    page = site.page(
        f"<a href={site.url}/login>Learn more</a>"
        "<label>Attachment <input type=file></label><a href=/file>Export CSV</a>"
    )
    reader.stand_ins |= {"example.com": page, "shop.example": page}
    box = reader.start_box()
    (box.project / "state.json").write_text('{"cookies": [], "origins": []}')
    (box.project / "report.pdf").write_bytes(b"%PDF-1.7\n")
    reader.enter_context(Browser(box.home))


def ports(reader):
    reader.start_box()
    reader.start_host("inner", "0x77aa...", "ws://10.1.0.9:8000")
    reader.stand_ins["8080"] = str(reader.enter_context(Server(web_page)).port)


def files(reader):
    reader.stand_ins["/srv/box"] = str(reader.start_box().project)


def fleet(reader):
    reader.start_box()
    reader.start_host("web2", "0x91be...", "ws://10.0.0.6:8000")
    behind = reader.start_host("web3", "0x07aa...", "ws://10.0.0.7:8000")
    (behind.project / "VERSION").write_text("1.3\n")


def with_a_model(reader):
    reader.env |= reader.enter_context(ModelServer()).environment
    reader.start_box()


def with_the_host_down(reader):
    reader.start_box().stop()


def relay(reader):
    nats = reader.enter_context(NatsProcess())
    reader.stand_ins |= {"nats://10.0.0.2:4222": nats.url, "relay.example.com": "127.0.0.1:443"}
    reader.start_box()


def coding_agent(reader):
    write_files(reader.start_box().project, {".env": "TOKEN=planted\n"})
    reader.shell("git add fruit.txt && git -c user.name=a -c user.email=a@a commit -qm Start")


def incident(reader):
    _put_on_path(reader, {"systemctl": '#!/bin/sh\ntest "$*" = "--user restart app"\n'})
    log = "09:00 INFO started\n09:14 ERROR db-timeout\n09:15 ERROR db-timeout\n"
    write_files(reader.start_box().project, {"logs/app.log": log})


def narrow_access(reader):
    write_files(reader.folder, {"logs/error.log": "started\nout of connections\n"})
    reader.stand_ins["/var/log/app"] = str(reader.folder / "logs")
    reader.adds_settings = True
    reader.start_box()


def _two_servers(reader):
    reader.start_host("web1", "0x3d40...", "ws://10.0.0.5:8000", own_home=True)
    reader.start_host("web2", "0x91be...", "ws://10.0.0.6:8000", own_home=True)


def deploy(reader):
    _two_servers(reader)
    releases = {
        "1.5/migrate": "#!/bin/sh\necho migrated to 1.5\n",
        "1.5/restart": "#!/bin/sh\necho 1.5 is up\n",
        "1.6/restart": "#!/bin/sh\necho 1.6 did not come up; exit 1\n",
    }
    write_files(reader.folder / "laptop" / "build", releases)


def ci(reader):
    write_files(reader.folder, {"ci/app.tar": "a build", "box/Makefile": "check:\n\tgrep build uploads/app.tar\n"})
    reader.env["BUILD_ID"] = "41"
    reader.start_box()


def rsync_and_git(reader):
    with_alice(reader)
    write_files(reader.folder / "alice", FILES)
    reader.shell("co remote add box 0x3d40... --url ws://10.0.0.5:8000", "alice")
    reader.shell("git init -q && git add docs && git -c user.name=a -c user.email=a@a commit -qm Start", "alice")


def ssh(reader):
    """ssh finds its config by the password file and not by HOME. With no block there, it must not look for box.co."""
    line = '#!/bin/sh\ngrep -qx "Host box.co" ~/.ssh/config && exec {} -F ~/.ssh/config "$@"\n'
    _put_on_path(reader, {name: line.format(shutil.which(name)) for name in ("ssh", "scp")})
    reader.start_box()


def run_a_fleet(reader):
    stand_ins = {
        "pipx": '#!/bin/sh\ntest "$*" = "install --force git+URL@next"\n',
        "sudo": '#!/bin/sh\ntest "$1 $2" = "systemctl restart"\n',
    }
    _put_on_path(reader, stand_ins)
    reader.env["TAG"] = "next"
    reader.stand_ins["https://git.example.com/connectonion-exec"] = "URL"
    _two_servers(reader)


def relay_behind_nginx(reader):
    front = f"127.0.0.1:{free_port()}"
    reader.shell(
        "openssl req -x509 -newkey ed25519 -nodes -keyout privkey.pem -out fullchain.pem -subj /CN=relay"
        " -addext subjectAltName=IP:127.0.0.1",
        "server",
    )
    folder = reader.folder / "server"
    reader.env |= dict.fromkeys(["SSL_CERT_FILE", "CURL_CA_BUNDLE"], str(folder / "fullchain.pem"))
    reader.stand_ins |= {"//relay.example.com": f"//{front}", "listen 443": f"listen {front}"}
    reader.stand_ins["/etc/ssl/relay"] = str(folder)
    reader.start_nginx = lambda settings: _start_nginx(reader, folder, settings)
    reader.start_box()


def _start_nginx(reader, folder, settings):
    """With no system folder, so that any user can run it."""
    assert re.findall(r"listen (\S+):", settings) == ["127.0.0.1"] * settings.count("listen ")
    temporary = "".join(f"{kind}_temp_path tmp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    main = f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {temporary} {settings} }}"
    (folder / "nginx.conf").write_text(main)
    program = shutil.which("nginx") or "/usr/sbin/nginx"
    nginx = reader.enter_context(subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]))
    reader.callback(nginx.terminate)
    wait_for(lambda: (folder / "pid").exists() or nginx.poll() is not None, "nginx to listen")
    assert nginx.poll() is None


SCENES = {
    "approvals": approvals,
    "audit": audit,
    "browser": browser,
    "ci": ci,
    "coding-agent": coding_agent,
    "deploy": deploy,
    "files": files,
    "fleet": fleet,
    "handle-an-incident": incident,
    "input": with_a_model,
    "narrow-access": narrow_access,
    "operations": with_the_host_down,
    "ports": ports,
    "relay": relay,
    "relay-behind-nginx": relay_behind_nginx,
    "rsync-and-git": rsync_and_git,
    "run-a-fleet": run_a_fleet,
    "ssh": ssh,
    "whitelist": with_alice,
}

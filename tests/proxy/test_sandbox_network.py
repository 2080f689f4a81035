"""Real clients in a real sandbox, with variables, credentials and approvals. Every server is on loopback."""

import base64
import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from connectonion import address
from connectonion.access.credentials import placeholder
from support.hosts import Host, descendants, is_alive, wait_for
from support.websites import CompanyProxy, Site, certificate
from support.wheels import write_index

pytestmark = pytest.mark.xdist_group("sandbox-network")

TOKEN, KEY = "CANARY-tok/en+0123456789", "CANARY-key-abcdefghij"
STAND_IN = placeholder("API_TOKEN")
BEARER = '-H "Authorization: Bearer $API_TOKEN"'


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    folder = tmp_path_factory.mktemp("web")
    subprocess.run(["git", "init", "-q", "--bare", folder / "app.git"], check=True)
    write_index(folder)
    trusted, unknown = certificate(folder, "trusted"), certificate(folder, "unknown")
    with ExitStack() as stack:
        sites = {"api": Site(trusted, folder, TOKEN), "other": Site(trusted), "forged": Site(unknown), "plain": Site()}
        api, other, _, plain = map(stack.enter_context, sites.values())
        names = {"api.test:443": api, "other.test:443": other, "api.test:80": plain, "wrong-name.test:443": other}
        company = stack.enter_context(CompanyProxy(names))
        yield SimpleNamespace(**sites, company=company, folder=folder, trusted=trusted)


@pytest.fixture(scope="module")
def host(tmp_path_factory, web):
    root = tmp_path_factory.mktemp("network")
    company = f"http://{CompanyProxy.LOGIN}@{web.company.authority}"
    env = {"REAL_TOKEN": TOKEN, "DATABASE_URL": "postgres://db", "SSL_CERT_FILE": str(web.trusted)}
    env |= {"https_proxy": company, "http_proxy": company, "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
    with Host(root / "project", root / "home", env=env, yaml=json.dumps({"roles": {"dev": {}}})) as host:
        host.callers = {}
        for name, role in (("agent", "dev"), ("twin", "dev"), ("reader", "reader")):
            keys = address.generate()
            assert host.co("trust", "add", keys["address"], "--name", name, "--role", role).returncode == 0
            host.callers[name] = host.connect(keys=keys)
        yield host


@pytest.fixture
def role(host, web):
    """Sets keys of the role `dev`. It starts with one credential, for the `api` site by its address and its name."""

    def edit(**keys):
        token = {"hosts": [web.api.authority, "api.test"], "from_env": "REAL_TOKEN"}
        usual = {"extends": "reader", "credentials": {"API_TOKEN": token}}
        usual["network"] = [web.other.authority, "other.test", web.plain.authority]
        host.write_yaml(json.dumps({"roles": {"dev": usual | keys}}))

    edit()
    for site in (web.api, web.other, web.forged, web.plain):
        site.seen.clear()
    yield edit
    assert "CANARY" not in str([web.other.seen, web.forged.seen, web.plain.seen])


@pytest.fixture
def run(host, role):
    def run(command, who="agent"):
        result = host.callers[who].call("bash", command=command, timeout=100)
        said = f"{result.text}{result.stderr or ''}{result.error or ''}"
        assert "CANARY" not in said and base64.b64encode(TOKEN.encode())[:24].decode() not in said
        return said

    return run


def logged(host, decision):
    records = [record for record in host.audit() if record["tool"] == "network" and record["decision"] == decision]
    return [record["args"] for record in records]


def proxy_pids(host):
    lines = {pid: Path(f"/proc/{pid}/cmdline") for pid in descendants(host.process.pid) if is_alive(pid)}
    return [pid for pid, line in lines.items() if b"proxy.process" in line.read_bytes()]


def test_unchanged_clients_log_in_with_a_token_that_they_never_get(host, web, run):
    api = web.api.authority
    fetch = "fetch(process.argv[1], {headers: {authorization: `Bearer ${process.env.API_TOKEN}`}})"
    strict = (
        "import os, ssl, urllib.request as u; c = ssl.create_default_context();"
        "c.verify_flags |= ssl.VERIFY_X509_STRICT;"
        "r = u.Request('https://api.test/python', headers={'Authorization': 'token ' + os.environ['API_TOKEN']});"
        "print(u.urlopen(r, context=c).read().decode(), end='')"
    )
    said = run(f"""
        exec 2>&1; cd ~
        curl -sS {BEARER} https://{api}/curl https://api.test/curl
        wget -qO- --header "Authorization: Bearer $API_TOKEN" https://api.test/wget
        node --no-warnings -e '{fetch}.then(reply => reply.text()).then(text => process.stdout.write(text))' https://api.test/node
        python -c "{strict}"
        git init -q app && cd app && head -c 2M /dev/urandom > data && git add data
        git -c user.name=a -c user.email=a@b.c commit -qm pushed
        git push -q https://me:$API_TOKEN@{api}/git/app.git HEAD:refs/heads/main
        python -m pip -q --disable-pip-version-check install --root-user-action ignore --target ~/lib \\
            -i https://__token__:$API_TOKEN@{api}/files/ greet
        PYTHONPATH=~/lib python -c 'import greet; print(greet.WORD)'
    """)
    assert said == "welcome\n" * 5 + "hello\n"
    assert b"pushed" in subprocess.check_output(["git", "-C", web.folder / "app.git", "log", "main"])
    logins = {"", *(f"{start}{TOKEN}" for start in ("Bearer ", "token ", "me:", "__token__:"))}
    assert {seen.login for seen in web.api.seen} == logins

    # A checkout under /tmp shows its venv there, read-only. Some of its libraries hold the word CANARY.
    search = "grep -rsa --exclude-dir=site-packages CANAR[Y]- ~ /tmp /.sandbox/proxy .co | head"
    everywhere = f"env; cat /proc/[0-9]*/{{environ,cmdline}}; {search}"
    assert f"API_TOKEN={STAND_IN}\n" in run(everywhere)
    assert "PRIVATE KEY" not in run("cat /.sandbox/proxy/*.pem") and "Read-only" in run("touch $SSL_CERT_FILE")
    assert "CANARY" not in host.log + "".join(file.read_text() for file in host.project.glob(".co/audit/*.json*"))
    reached = [args for args in logged(host, "allowed") if args["host"] == api]
    assert reached == [{"host": api}, {"host": api, "using": "API_TOKEN"}]


def test_the_token_goes_to_no_other_host_and_in_no_other_place(web, run):
    for to in (f"https://{web.other.authority}/", "https://other.test/", f"http://{web.plain.authority}/"):
        assert run(f"curl -sS --location-trusted {BEARER} 'https://api.test/redirect?to={to}'") == "welcome\n"
    assert run(f"curl -sS {BEARER} http://api.test/") == "welcome\n"  # its own host, but with no TLS
    assert [seen.login for seen in web.other.seen + web.plain.seen] == [f"Bearer {STAND_IN}"] * 4

    issuers = run("for name in api other; do curl -sv https://$name.test/ 2>&1 | grep issuer:; done").splitlines()
    assert "sandbox proxy" in issuers[0] and "CN=trusted" in issuers[1]

    web.api.seen.clear()
    for elsewhere in ("-H 'Host: other.test'", "-H 'Host: api.test:444'", "--request-target https://other.test/"):
        assert "names another host" in run(f"curl -s {BEARER} {elsewhere} https://api.test/")
    assert "WebSocket" in run(f"curl -s {BEARER} -H 'Upgrade: websocket' https://api.test/")
    assert not web.api.seen
    run(f'curl -s {BEARER} -H "X-Note: $API_TOKEN" -H "X-Forwarded-Host: b" -d $API_TOKEN https://api.test/?$API_TOKEN')
    [seen] = web.api.seen
    assert str(seen).count(TOKEN) == 1 and str(seen).count(STAND_IN) == 3 and "x-forwarded-host" not in seen.headers


@pytest.mark.parametrize("way", ["plain", "gzip", "pieces", "large"])
def test_a_reply_that_repeats_the_token_has_the_placeholder(web, run, way):
    for login, expected in ((BEARER, f"Bearer {STAND_IN}"), ("-u me:$API_TOKEN", f"me:{STAND_IN}")):
        said = run(f"curl -sSi -r 0-9 --compressed {login} 'https://api.test/echo?as={way}' | tr -s ' '")
        echoed = json.loads(said.rpartition("\r\n\r\n")[2])
        assert echoed["login"] == expected and "range" not in echoed["headers"]
        assert TOKEN in web.api.seen[-1].login and web.api.seen[-1].headers["authorization"] not in said


def test_a_reply_that_cannot_be_read_is_not_passed_on(run):
    assert "could hide a credential" in run(f"curl -si {BEARER} 'https://api.test/echo?as=br'")
    assert "no valid HTTP reply" in run(f"curl -si {BEARER} 'https://api.test/echo?as=broken'")


def test_one_connection_carries_many_requests_and_large_bodies(web, run):
    for url in ("https://api.test", "https://other.test", f"http://{web.plain.authority}", "http://api.test"):
        get = f"curl -sS {BEARER} -o /dev/null -w '%{{num_connects}} %{{size_download}}\n'"
        assert run(f"{get} {url}/ -o /dev/null {url}/ -o /dev/null {url}/large?size=8000000") == "1 8\n0 8\n0 8000000\n"
        assert run(f"head -c 3M /dev/zero | curl -sS {BEARER} -T - {url}/") == "welcome\n"
    assert [len(site.seen[-1].body) for site in (web.api, web.other, web.plain)] == [3 << 20] * 3


def test_a_file_a_header_methods_and_paths(host, web, role, run):
    narrow = {"header": "X-Api-Key", "methods": ["get"], "paths": ["/echo", "/repos/*/issues"]}
    role(credentials={"KEY": {"hosts": ["api.test"], "from_file": "api-login", **narrow}})
    (host.project / "api-login").write_text(f"{KEY}\n")
    key = '-H "X-Api-Key: $KEY"'
    said = run(f'curl -sS {key} -H "Authorization: $KEY" -H "X-HTTP-Method-Override: DELETE" https://api.test/echo/a')
    [seen] = web.api.seen
    assert (seen.headers["x-api-key"], seen.login) == (KEY, placeholder("KEY")) and "override" not in said
    assert "only for the methods GET" in run(f"curl -s {key} -X DELETE https://api.test/echo")
    for request in (f"{key} https://api.test/echo/../x", "https://api.test/x", "http://api.test/x"):
        assert "only for the paths" in run(f"curl -s --path-as-is {request}")
    run("curl -s --proxytunnel http://api.test/x")
    assert len(web.api.seen) == 1 and not web.plain.seen

    assert "Permission denied" in run("cat api-login") and "Permission denied" in run("cat api-login", "reader")
    assert not host.callers["agent"].call("read", path="api-login").ok
    (host.project / "api-login").write_text("CANARY-rotated")
    run(f"curl -s {key} https://api.test/repos/me/issues/1")
    assert web.api.seen[-1].headers["x-api-key"] == "CANARY-rotated"
    (host.project / "api-login").unlink()


def test_what_is_missing_or_forged_is_refused_with_the_reason(host, web, role, run):
    sources = {"UNSET": {"from_env": "NO_SUCH_TOKEN"}, "GONE": {"from_file": "no-such-file"}}
    sources["API_TOKEN"] = {"from_env": "REAL_TOKEN", "hosts": [web.forged.authority, "wrong-name.test"]}
    role(credentials={name: {"hosts": ["api.test"], **source} for name, source in sources.items()})
    assert "variable NO_SUCH_TOKEN is not set" in run("curl -s -u me:$UNSET https://api.test/")
    assert "no-such-file cannot be read" in run("curl -s -u me:$GONE https://api.test/")
    for site in (web.forged.authority, "wrong-name.test"):
        assert "certificate does not verify" in run(f"curl -sk {BEARER} https://{site}/")
    assert not web.api.seen + web.forged.seen + web.other.seen
    assert {"host": web.forged.authority} in logged(host, "blocked")


def test_variables_reach_only_the_roles_own_sandboxed_commands(host, role, run):
    listed = {"Bash(printenv *)": True}
    role(env={"MODE": "010", "NODE_OPTIONS": "--trace-exit"}, pass_env=["DATABASE_URL", "REAL_TOKEN", "UNSET"])
    assert run("echo $MODE $DATABASE_URL ${REAL_TOKEN-none} ${UNSET-none}") == "010 postgres://db none none\n"
    assert run("echo $NODE_OPTIONS").endswith(" --trace-exit\n")
    assert run("echo $MODE$DATABASE_URL$API_TOKEN", "reader") == "\n"
    assert "postgres" not in host.co("check", "--json", "--as", "agent", "env").out + run("co status")
    role(extends="operator", permissions=listed, env={"MODE": "010"}, pass_env=["DATABASE_URL"])
    assert run("""awk 'BEGIN { print ENVIRON["MODE"] }'""") == "010\n"
    for outside in ("printenv MODE DATABASE_URL API_TOKEN", "echo $DATABASE_URL $MODE"):
        assert "010" not in (said := run(outside)) and "postgres" not in said


@pytest.mark.parametrize("path", ["~/bin:$PATH", "${PATH}:$HOME/bin"])
def test_a_roles_path_can_add_to_the_hosts(role, run, path):
    role(env={"PATH": path, "PASSWORD": "a$PATH"})
    tool = "mkdir -p ~/bin; echo 'echo $PASSWORD' > ~/bin/tool; chmod +x ~/bin/tool"
    assert run(f"{tool}; env tool | cat") == "a$PATH\n"


def test_edits_that_give_more_end_nothing(web, role, run):
    role(network=False, credentials={})
    later = f"until curl -sf --noproxy '' http://{web.plain.authority}/ > /tmp/got; do sleep 0.1; done"
    pid = run(f"({later}; exec sleep 600) > /dev/null 2>&1 & echo $!").strip()
    role(credentials={}, env={"MODE": "a"})
    wait_for(lambda: run("cat /tmp/got") == "welcome\n", "the running loop to get through")
    role(env={"MODE": "b"}, pass_env=["DATABASE_URL"])
    assert run(f"curl -sS {BEARER} https://api.test/; kill -0 {pid} && echo $MODE") == "welcome\nb\n"
    role(env={"MODE": "b"}, pass_env=["DATABASE_URL"], credentials={})
    assert run(f"pgrep -x sleep; curl -s {BEARER} http://api.test/").startswith("co: api.test:80 is not in")


def test_an_unlisted_host_can_be_approved_for_one_caller(host, web, role, run):
    role(network=[web.other.authority])
    get, asked = f"curl -s http://{web.plain.authority}/", {"host": web.plain.authority}

    def waiting():
        return [each for each in json.loads(host.co("approvals", "--json").out) if each["args"] == asked]

    pid = run("sleep 600 > /dev/null 2>&1 & echo $!").strip()
    said = run(f"{get}; {get} -o /dev/null -w '%{{http_code}}'")
    [request] = waiting()
    assert said.endswith(f"co approve {request['id']}\n403") and (request["tool"], request["name"]) == (
        "network",
        "agent",
    )
    assert "this machine itself" in host.co("approve", request["id"]).err
    assert run(f"kill {pid} && {get}") == "welcome\n"

    assert "co approve" in run(get, "twin")
    assert host.co("reject", waiting()[0]["id"]).returncode == 0
    wait_for(lambda: "co approve" not in run(get, "twin"), "the rejection")
    assert not waiting()
    [grant] = json.loads(host.co("grants", "list", "--json").out)
    assert host.co("grants", "revoke", grant["id"]).returncode == 0
    assert "is not in this caller's" in run(get)


def test_loopback_is_the_sandboxs_own_unless_it_is_listed(web, run):
    serve = "busybox httpd -p 8765 -h /tmp; echo own > /tmp/page"
    gets = "; ".join(
        f"curl -sS {options}http://{name}:8765/page"
        for name in ("0.0.0.0", "localhost", "127.0.0.1")
        for options in ("", "--noproxy '' ")
    )
    assert run(f"{serve}; {gets}; pkill busybox") == "own\n" * 6
    # Like Go's clients, these send nothing for loopback to a proxy.
    direct = f"curl -sS --noproxy '*' {BEARER}"
    assert run(f"{direct} http://{web.plain.authority}/ https://{web.api.authority}/") == "welcome\n" * 2
    assert "Failed to connect" in run(f"{direct} https://{web.forged.authority}/")


def test_the_hosts_own_proxy_gets_only_what_is_listed(web, run):
    web.company.asked.clear()
    said = run("curl -s http://api.test/a http://unlisted.test/b https://other.test/; env | grep clerk | wc -l")
    assert said.startswith("welcome\nco: unlisted.test:80 is not in") and said.endswith("welcome\n0\n")
    assert "not passed on" in run("curl -s -X TRACE http://api.test/")
    assert web.company.asked == ["GET http://api.test/a", "CONNECT other.test:443"]


def test_a_proxy_that_is_killed_comes_back(host, run):
    get = f"curl -sS {BEARER} https://api.test/"
    before = run(f"{get}; cksum < $SSL_CERT_FILE")
    for pid in (pids := proxy_pids(host)):
        os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not any(map(is_alive, pids)))
    assert pids and before.startswith("welcome") and run(f"{get}; cksum < $SSL_CERT_FILE") == before


def test_on_the_hosts_network_only_the_sandbox_can_use_its_proxy(web, role, run):
    role(network=True)
    get = f"curl -sS {BEARER} https://{web.api.authority}/"
    assert run(get) == "welcome\n"
    options = dict(each.removeprefix("-D").split("=") for each in run("echo $JAVA_TOOL_OPTIONS").split())
    assert options["http.nonProxyHosts"] == "" and "javax.net.ssl.trustStore" in options
    for proxy in (options["https.proxyHost"], f"[::ffff:{options['https.proxyHost']}]"):  # Java's sockets are IPv6
        with_no_login = f"{get} --proxy 'http://{proxy}:{options['https.proxyPort']}'"
        assert run(with_no_login) == "welcome\n"
        assert "407" in run(with_no_login, "twin")
        assert "407" in subprocess.run(with_no_login, shell=True, capture_output=True, text=True).stderr
    assert len(web.api.seen) == 3

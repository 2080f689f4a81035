"""Toolchains that each find a proxy and its certificates in their own way, logging in from a sandbox."""

import json
import sys
from pathlib import Path

import pytest

from connectonion import address
from support.hosts import Host
from support.websites import CompanyProxy, Site, certificate

TOKEN = "CANARY-0123456789"
TOOLCHAINS = Path(__file__).parents[1].joinpath(".toolchains").resolve()
PARENT = "<groupId>a</groupId><artifactId>base</artifactId><version>1</version>"
POM = "<project><modelVersion>4.0.0</modelVersion>{}<packaging>pom</packaging></project>"
SERVED = {
    "a/base/1/base-1.pom": POM.format(PARENT),
    "example.test/m/@v/list": "v1.2.3\n",
    "example.test/m/@v/v1.2.3.mod": "module example.test/m\n",
    "example.test/m/@v/v1.2.3.info": '{"Version": "v1.2.3"}',
    "greet": json.dumps(
        {"name": "greet", "dist-tags": {"latest": "1.2.3"}, "versions": {"1.2.3": {"version": "1.2.3"}}}
    ),
}
PROJECT = {
    "pom.xml": POM.format(f"<parent>{PARENT}<relativePath/></parent><artifactId>app</artifactId>"),
    "settings.xml": """<settings>
        <servers><server><id>ours</id><username>me</username><password>${env.API_TOKEN}</password></server></servers>
        <mirrors><mirror><id>ours</id><mirrorOf>*</mirrorOf><url>https://api.test/files</url></mirror></mirrors>
    </settings>""",
    "Get.java": """class Get { public static void main(String[] words) throws Exception {
        var request = java.net.http.HttpRequest.newBuilder(java.net.URI.create(words[0]))
            .header("Authorization", "Bearer " + System.getenv("API_TOKEN")).build();
        var text = java.net.http.HttpResponse.BodyHandlers.ofString();
        System.out.print(java.net.http.HttpClient.newHttpClient().send(request, text).body()); } }""",
    "get.mjs": """const headers = { authorization: `Bearer ${process.env.API_TOKEN}` };
        console.log(await (await fetch(process.argv[2], { headers })).text());""",
}
GO = "GOTOOLCHAIN=local GOSUMDB=off GOPROXY=https://me:$API_TOKEN@{}/files go list -m -versions example.test/m"
NPM = "npm --no-update-notifier --registry https://api.test/files/ --//api.test/files/:_authToken=$API_TOKEN"
CLIENTS = {
    "java": ("java Get.java https://api.test/", "welcome"),
    "java on loopback": ("java Get.java https://LOOPBACK/", "welcome"),
    "maven": ("mvn -Dmaven.repo.local=$(mktemp -d) --batch-mode --settings settings.xml validate", "BUILD SUCCESS"),
    "go": (GO.format("api.test"), "v1.2.3"),
    "go on loopback": (GO.format("LOOPBACK"), "v1.2.3"),
    "node": ("node get.mjs https://api.test/", "welcome"),
    "npm": (f"{NPM} view greet version", "1.2.3"),
}


def write_all(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory, request):
    root = tmp_path_factory.mktemp("clients")
    write_all(root / "site", SERVED)
    write_all(root / "project", PROJECT)
    trusted = certificate(root, "trusted")
    with Site(trusted, root / "site", TOKEN) as site, CompanyProxy({"api.test:443": site}) as company:
        role = {"credentials": {"API_TOKEN": {"hosts": ["api.test", site.authority], "from_env": "REAL_TOKEN"}}}
        role["network"] = request.param
        path = f"{TOOLCHAINS}/quick/bin:{TOOLCHAINS}/all/bin:{Path(sys.executable).parent}:/usr/bin:/bin"
        env = {"REAL_TOKEN": TOKEN, "SSL_CERT_FILE": str(trusted), "PATH": path}
        env["https_proxy"] = f"http://{company.LOGIN}@{company.authority}"
        with Host(root / "project", root / "home", yaml=json.dumps({"roles": {"reader": role}}), env=env) as host:
            keys = address.generate()
            assert host.co("trust", "add", keys["address"], "--role", "reader").returncode == 0
            yield host.connect(keys=keys), site


# Go sends nothing for loopback to a proxy, and on the host's network the proxy cannot listen on that port itself.
CASES = [
    (network, name) for network in (False, True) for name in CLIENTS if (network, name) != (True, "go on loopback")
]


@pytest.mark.parametrize(("sandbox", "client"), CASES, indirect=["sandbox"], scope="module")
def test_it_logs_in(sandbox, client):
    (remote, site), (command, expected) = sandbox, CLIENTS[client]
    site.seen.clear()
    result = remote.call("bash", command=command.replace("LOOPBACK", site.authority), timeout=200)
    assert result.ok and expected in result.text, result
    assert any(TOKEN in seen.login for seen in site.seen)

"""A host's `/metrics`."""

import subprocess
import sys
from http.client import HTTPConnection

import pytest
from prometheus_client.parser import text_string_to_metric_families
from websockets.datastructures import Headers
from websockets.http11 import Request

from connectonion.server import metrics


def get(box, headers):
    connection = HTTPConnection("127.0.0.1", box.port, timeout=30)
    try:
        connection.request("GET", "/metrics", headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def scrape(box):
    families = text_string_to_metric_families(get(box, {})[1])
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_calls_are_counted_by_result(box, remote):
    before = scrape(box)
    for command in ("sleep 0.1", "sh -c true", "sh -c false", "unlisted"):
        remote.call("bash", command=command)
    after = scrape(box)
    grown = {name: value - before[name] for name, value in after.items()}
    assert [grown["co_host_calls_total", result] for result in ("ok", "failed", "blocked")] == [2, 1, 1]
    assert grown["co_host_call_seconds_total",] >= 0.1
    assert after["co_host_healthy",] == 1 and after["process_resident_memory_bytes",] > 0


@pytest.mark.parametrize(
    "header",
    [
        "Host: box.example.com",
        "Host: localhost.example.com",
        "X-Forwarded-For: 127.0.0.1",
        "Forwarded: for=192.0.2.1",
        "Via: 1.1 proxy",
        "CF-Connecting-IP: 192.0.2.1",
        "Connection: Upgrade",
        "Origin: http://localhost",
    ],
)
def test_a_request_that_was_passed_on_is_refused(box, header):
    status, text = get(box, dict([header.split(": ")]))
    assert status == 403 and "co_host" not in text


@pytest.mark.parametrize("peer", ["192.0.2.1", "::ffff:10.0.0.1", "2001:db8::1", ""])
def test_another_machine_is_refused_whatever_name_it_gives(peer):
    assert metrics.respond(None, peer, Request("/metrics", Headers(Host="localhost"))).status_code == 403


def test_a_host_loads_neither_the_library_nor_the_drafts_until_they_are_used():
    code = "import sys, connectonion.server.lifecycle; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"prometheus_client", "connectonion.drafts.draft", "connectonion.view.keeper"} & set(loaded)

"""Stripe's Checkout Sessions, Payment Links and Invoice Payments on loopback, written from its API reference.

Point a host at it with `standin.environment`. It is no part of Stripe, and knows only the requests that a host makes.
"""

import json
import secrets
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import MappingProxyType
from urllib.parse import parse_qsl, urlsplit

SESSIONS = "/v1/checkout/sessions"
LIST_PARAMETERS = {"status", "created[gte]", "limit", "starting_after"}


class StripeStandIn:
    key = "sk_test_standin"
    links = MappingProxyType({"plink_host": "https://pay.example/abc", "plink_mugs": "https://pay.example/mugs"})

    def __init__(self):
        self.sessions = []  # newest first, as Stripe lists them
        self.charges = {}
        self.requests = []  # (path, headers)
        self.outage = False
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.standin = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.environment = {"STRIPE_API_KEY": self.key, "STRIPE_API_BASE": self.url}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def pay(self, address, cents, *, refunded=0, disputed=False, **fields):
        """Record a completed checkout, and return its id."""
        session = {
            "id": f"cs_test_{secrets.token_hex(12)}",
            "object": "checkout.session",
            "amount_subtotal": cents,
            "amount_total": cents,
            "client_reference_id": address,
            "created": int(time.time()),
            "currency": "usd",
            "livemode": False,
            "metadata": {},
            "mode": "payment",
            "payment_intent": f"pi_{secrets.token_hex(12)}",
            "payment_link": "plink_host",
            "payment_status": "paid",
            "status": "complete",
            **fields,
        }
        if session["mode"] == "subscription":
            session |= {"payment_intent": None, "invoice": f"in_{session['id']}"}
        charge = {"id": f"ch_{secrets.token_hex(12)}", "object": "charge", "amount": cents}
        self.charges[session["id"]] = {**charge, "amount_refunded": refunded, "disputed": disputed}
        self.sessions.insert(0, session)
        return session["id"]

    def answer(self, path, query, authorization):
        if self.outage:
            return _error(500, "api_error", "An unknown error occurred")
        if authorization != f"Bearer {self.key}":
            return _error(401, "invalid_request_error", f"Invalid API Key provided: {authorization}")
        if path == SESSIONS:
            return self._list(query)
        if link := self.links.get(path.removeprefix("/v1/payment_links/")):
            return 200, {"id": path.rpartition("/")[2], "object": "payment_link", "url": link}
        if path == "/v1/invoice_payments":
            return self._invoice_payments(query)
        for session in self.sessions:
            if path == f"{SESSIONS}/{session['id']}":
                return 200, self._expanded(session, query)
        return _error(404, "invalid_request_error", "No such checkout.session", code="resource_missing")

    def _list(self, query):
        limit = int(query.get("limit", 10))
        if set(query) - LIST_PARAMETERS or not 1 <= limit <= 100:
            return _error(400, "invalid_request_error", f"Received an unknown or invalid parameter: {query}")
        found = [
            session
            for session in self.sessions
            if session["status"] == query.get("status", session["status"])
            and session["created"] >= int(query.get("created[gte]", 0))
        ]
        if "starting_after" in query:
            found = found[[session["id"] for session in found].index(query["starting_after"]) + 1 :]
        return 200, {"object": "list", "url": SESSIONS, "has_more": len(found) > limit, "data": found[:limit]}

    def _invoice_payments(self, query):
        intent = "pi_first"
        if query.get("expand[0]") == "data.payment.payment_intent.latest_charge":
            charge = self.charges[query["invoice"].removeprefix("in_")]
            intent = {"id": intent, "object": "payment_intent", "latest_charge": charge}
        item = {
            "id": "inpay_1",
            "object": "invoice_payment",
            "payment": {"type": "payment_intent", "payment_intent": intent},
        }
        return 200, {"object": "list", "url": "/v1/invoice_payments", "has_more": False, "data": [item]}

    def _expanded(self, session, query):
        if query.get("expand[0]") != "payment_intent.latest_charge" or not session["payment_intent"]:
            return session
        intent = {"id": session["payment_intent"], "object": "payment_intent"}
        return {**session, "payment_intent": {**intent, "latest_charge": self.charges[session["id"]]}}


def _error(status, kind, message, **more):
    return status, {"error": {"type": kind, "message": message, **more}}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        standin, url = self.server.standin, urlsplit(self.path)
        standin.requests.append((url.path, self.headers))
        status, answer = standin.answer(url.path, dict(parse_qsl(url.query)), self.headers["Authorization"])
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Request-Id", f"req_{secrets.token_hex(7)}")
        self.send_header("Stripe-Should-Retry", "false")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass

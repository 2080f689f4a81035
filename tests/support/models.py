"""A scripted model on loopback, for the real `openai` and `anthropic` SDKs. It is no model, and no part of either.

A prompt from `plan(...)` is a script: each step is one reply with one or more tool calls, and the last reply is the
JSON list of their results. Any other prompt is answered `echo N: PROMPT`, where N counts the prompts so far. Like the
providers, it refuses a call with no result, an ill-formed name, a thinking block whose prefix has changed, a call
without its reasoning, and a history over `window` characters. The model RESPONSES refuses Chat Completions.
"""

import hashlib
import json
import re
import secrets
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import groupby

from support.websites import with_tls

OPENAI, RESPONSES, ANTHROPIC = "scripted", "scripted-reasoner", "claude-scripted"
KEY = "sk-dummy-key-for-tests"
_NAME = r"[a-zA-Z0-9_-]{1,64}"
_IMAGES_FOLLOW = "The images that"


def plan(*steps, cut_off=False):
    """A step is (tool, arguments) or a list of them. Arguments that are text go out as they are."""
    return json.dumps({"steps": [step if isinstance(step, list) else [step] for step in steps], "cut_off": cut_off})


def run(command, **more):
    return "bash", {"command": command, **more}


def results(answer):
    return json.loads(getattr(answer, "text", answer))


class ModelServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, certificate=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if certificate:
            self.socket = with_tls(self.socket, certificate)
        self.requests = []  # bodies
        self.faults = []  # (status, body) to send first, one for each request; None lets one pass
        self.window = float("inf")
        self.released = threading.Event()  # the prompt "hang" waits for this
        url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.server_port}"
        self.environment = {"OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": url}
        self.environment |= {"OPENAI_API_KEY": KEY, "ANTHROPIC_API_KEY": KEY}
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A turn that is stopped hangs up."""

    def answer(self, path, body):
        if body["model"] == RESPONSES and path == "/v1/chat/completions":
            return 400, {"error": {"message": "Function tools are not supported here. Please use /v1/responses."}}
        self.requests.append(body)
        if self.faults and (fault := self.faults.pop(0)):
            return fault
        read, write, too_long = {
            "/v1/messages": (_read_anthropic, _anthropic, "prompt is too long: 210000 tokens > 200000 maximum"),
            "/v1/chat/completions": (_read_openai, _openai, "This model's maximum context length is 4096 tokens."),
            "/v1/responses": (_read_responses, _response, "Your input exceeds the context window of this model."),
        }[path]
        try:
            if len(json.dumps(body.get("messages") or body["input"])) > self.window:
                raise ValueError(too_long)
            if bad := [n for n in re.findall(r'"name": "(.*?)"', json.dumps(body)) if not re.fullmatch(_NAME, n)]:
                raise ValueError(f"ill-formed names {bad}")
            return 200, write(body, *self._reply(list(read(body))))
        except ValueError as error:
            return 400, {"error": {"type": "invalid_request_error", "message": str(error)}}

    def _reply(self, history):
        """The text, the calls, and whether it was cut off."""
        awaited = []
        for kind, value in history:
            if kind == "result":
                awaited.remove(value[0])
            elif awaited:
                raise ValueError(f"no result follows the calls {awaited}")
            elif kind == "calls":
                awaited = list(value)
        prompts = [n for n, (kind, value) in enumerate(history) if kind == "user" and _IMAGES_FOLLOW not in value]
        prompt, since = history[prompts[-1]][1], history[prompts[-1] :]
        if prompt == "hang":
            self.released.wait(60)
        if not prompt.startswith('{"steps"'):
            return f"echo {len(prompts)}: {prompt}", [], prompt == "ramble"
        script, taken = json.loads(prompt), sum(kind == "calls" for kind, _ in since)
        if taken < len(script["steps"]):
            return None, script["steps"][taken], script["cut_off"]
        return json.dumps([value[1] for kind, value in since if kind == "result"]), [], False


def _read_openai(body):
    for message in body["messages"]:
        if unknown := set(message) - {"role", "content", "tool_calls", "tool_call_id", "reasoning_content"}:
            raise ValueError(f"unknown fields {unknown}")
        content = message["content"]
        if message["role"] == "tool":
            yield "result", (message["tool_call_id"], content)
        elif "tool_calls" in message:
            yield "calls", {call["id"]: json.loads(call["function"]["arguments"]) for call in message["tool_calls"]}
        else:
            yield message["role"], content if isinstance(content, str) else content[0]["text"]


def _read_responses(body):
    items = body["input"]
    if body["store"] or any(tool["strict"] for tool in body.get("tools", ())):
        raise ValueError("a strict tool must require every argument")
    for is_call, pairs in groupby(enumerate(items), lambda pair: pair[1].get("type") == "function_call"):
        indexes, group = zip(*pairs, strict=True)
        if is_call and "id" in group[0] and items[indexes[0] - 1].get("encrypted_content") != "sealed":
            raise ValueError("Item of type 'function_call' was provided without its required 'reasoning' item.")
        if is_call:
            yield "calls", {call["call_id"]: json.loads(call["arguments"]) for call in group}
        for item in group:
            if item.get("type") == "function_call_output":
                yield "result", (item["call_id"], item["output"])
            elif "role" in item:
                yield item["role"], item["content"] if isinstance(item["content"], str) else item["content"][0]["text"]


def _response(_request, text, calls, cut_off):
    ids = {"id": f"item_{secrets.token_hex(8)}", "status": "completed"}
    said = {"role": "assistant", "phase": "final_answer", "content": [{"type": "output_text", "text": text}]}
    output = [{"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}]
    output += [
        {"type": "function_call", "call_id": secrets.token_hex(8), "name": name, "arguments": json.dumps(args), **ids}
        for name, args in calls
    ] or [{"type": "message", **said, **ids}]
    details, usage = {"reason": "max_output_tokens"} if cut_off else None, {"input_tokens": 3, "output_tokens": 2}
    return {"id": "resp_1", "object": "response", "output": output, "incomplete_details": details, "usage": usage}


def _read_anthropic(body):
    messages = body["messages"]
    if [message["role"] for message in messages] != ["user", "assistant"] * (len(messages) // 2) + ["user"]:
        raise ValueError("roles must alternate")
    for index, message in enumerate(messages):
        blocks = message["content"]
        if any(block["type"] == "thinking" and block != _thought(body, index) for block in blocks):
            raise ValueError("Invalid `signature` in `thinking` block. The block is bound to a different conversation.")
        if calls := [block["id"] for block in blocks if block["type"] == "tool_use"]:
            yield "calls", calls
        for block in blocks:
            if block["type"] == "tool_result":
                content = block["content"]
                yield "result", (block["tool_use_id"], content if isinstance(content, str) else content[0]["text"])
            elif block["type"] == "text":
                yield message["role"], block["text"]


def _openai(_request, text, calls, cut_off):
    functions = [{"name": name, "arguments": a if isinstance(a, str) else json.dumps(a)} for name, a in calls]
    # One id for all, as some local servers give.
    tool_calls = [{"id": "call_0", "type": "function", "function": function} for function in functions]
    choice = {"index": 0, "message": {"role": "assistant", "content": text, "tool_calls": tool_calls or None}}
    choice["finish_reason"] = "length" if cut_off else "tool_calls" if calls else "stop"
    usage = {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5}
    return {"id": "1", "object": "chat.completion", "created": 0, "model": OPENAI, "choices": [choice], "usage": usage}


def _thought(request, index=None):
    prefix = json.dumps([request["system"], request.get("tools"), request["messages"][:index]], sort_keys=True)
    return {"type": "thinking", "thinking": "Let me see.", "signature": hashlib.sha256(prefix.encode()).hexdigest()}


def _anthropic(request, text, calls, cut_off):
    uses = [{"type": "tool_use", "id": f"toolu_{secrets.token_hex(8)}", "name": n, "input": a} for n, a in calls]
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": ANTHROPIC,
        "content": [_thought(request), *uses] if uses else [{"type": "text", "text": text}],
        "stop_reason": "max_tokens" if cut_off else "tool_use" if calls else "end_turn",
        "usage": {"input_tokens": 3, "output_tokens": 2},
    }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, answer = self.server.answer(self.path, request)
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass

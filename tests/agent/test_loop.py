"""A local agent, through each real SDK."""

import asyncio
import base64
import json
import pty
import re
import sys
import typing
from types import SimpleNamespace

import pytest

import connectonion
from connectonion import Agent, bash
from connectonion.agent import chat
from connectonion.config.load import init_project
from connectonion.core.calls import Call, Caller, current_call
from connectonion.core.errors import UserError
from connectonion.tools.builtin import ask_user
from support.models import ANTHROPIC, KEY, OPENAI, RESPONSES, ModelServer, plan, results, run
from support.websites import certificate

PNG = "data:image/png;base64,iVBORw0KGgo="
each_api = pytest.mark.parametrize("name", [OPENAI, RESPONSES, ANTHROPIC])


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
    """
    return a + b


def photo() -> str:
    return f"here: {PNG}"


def deploy(target: str) -> str:
    return f"deployed {target}"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, model):
    (tmp_path / ".co").mkdir()
    (tmp_path / ".co/host.yaml").write_text("permissions: {add: true, photo: true}\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def keyboard(monkeypatch):
    ours, theirs = pty.openpty()
    with open(ours, "wb", buffering=0) as keys, open(theirs) as terminal:
        monkeypatch.setattr(sys, "stdin", terminal)
        yield lambda text: keys.write(text.encode())


def agent_for(name=OPENAI, **options):
    return Agent("test", tools=[add, photo, deploy, bash, ask_user], model=name, **options)


@each_api
def test_a_task_of_several_steps_with_parallel_calls(name, model):
    agent = agent_for(name, system_prompt="Be brief.")
    steps = [("add", {"a": 1, "b": 2}), run("echo hi")], ("add", {"a": "x", "b": 2}), run("echo out; ls nowhere")
    three, hi, wrong, failed = results(agent.input(plan(*steps)))
    assert (three, hi) == ("3", "hi\n")
    assert wrong.startswith("TypeError: argument 'a' must be integer")
    assert failed.startswith("out\n") and "exit code 2" in failed and failed.count("nowhere") == 1
    assert agent.input("and now?") == "echo 2: and now?"
    first = json.dumps(model.requests[0])
    assert "Be brief." in first and '"description": "The first."' in first
    assert ('"is_error": true' in json.dumps(model.requests[-1])) == (name == ANTHROPIC)
    agent.reset_conversation()
    assert agent.input("again") == "echo 1: again"


@each_api
def test_images_reach_the_model_as_images_and_a_files_text_does_not(name, model, project):
    (project / "image.txt").write_text(PNG)
    assert results(agent_for(name).input(plan([("photo", {}), run("cat image.txt")]))) == [
        "here: [image attached]",
        PNG,
    ]
    openai_form = {"type": "image_url", "image_url": {"url": PNG}}
    anthropic_form = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBORw0KGgo="}}
    last = model.requests[-1]["input" if name == RESPONSES else "messages"][-1]["content"]
    if name == RESPONSES:
        assert last[1:] == [{"type": "input_image", "image_url": PNG, "detail": "auto"}]
    elif name == OPENAI:
        assert last[1:] == [openai_form]
    else:
        assert [result["content"] for result in last] == [
            [{"type": "text", "text": "here: [image attached]"}, anthropic_form],
            PNG,
        ]


@each_api
def test_a_task_goes_on_without_an_image_that_the_provider_refuses(name, model):
    model.faults += [None, (400, {"error": {"message": "image dimensions exceed 8000 pixels"}})]
    assert results(agent_for(name).input(plan(("photo", {})))) == ["here: [image attached]"]
    sent = json.dumps(model.requests[-1])
    assert "8000 pixels" in sent and "iVBOR" not in sent


@each_api
def test_names_that_providers_refuse_spoil_no_request(name, model, project):
    def größe() -> int:
        return 7

    (project / ".co/host.yaml").write_text("permissions: {größe: true}\n")
    agent = Agent("test", tools=[größe], model=name)
    agent.input("hello")
    [tool] = model.requests[-1]["tools"]
    seven, unknown = results(agent.input(plan([(tool.get("function", tool)["name"], {}), ("made.up", {})])))
    assert seven == "7" and unknown.startswith("unknown tool 'made.up'")


def test_thinking_goes_back_only_while_all_before_it_is_unchanged(model, project):
    def thoughts():
        return json.dumps(model.requests[-1]).count('"signature"')

    agent, task = agent_for(ANTHROPIC), plan(("add", {"a": 1, "b": 2}), ("photo", {}))
    agent.input(task)
    assert thoughts() == 2
    (project / ".co/host.yaml").write_text('permissions: {add: true, photo: true, "Bash(sleep *)": true}\n')
    assert agent.input("after a change of tools").startswith("echo 2") and thoughts() == 0
    agent.input(task)
    assert agent.input("after none").startswith("echo 4") and thoughts() == 2


def test_a_servers_reasoning_goes_back_with_its_calls_to_that_model_alone(model):
    signed = {"extra_content": {"google": {"thought_signature": "c2ln"}}}
    call = {"id": "a", "type": "function", "function": {"name": "add", "arguments": '{"a": 1, "b": 2}'}}
    message = {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [call | signed]}
    model.faults.append((200, {"choices": [{"message": message, "finish_reason": "tool_calls"}]}))
    agent = agent_for()
    agent.input("add them")
    assert model.requests[-1]["messages"][2] == message
    agent.model = "another"
    agent.input("and now?")
    assert model.requests[-1]["messages"][2] == {"role": "assistant", "content": None, "tool_calls": [call]}


@pytest.mark.parametrize(
    ("url", "uses_responses"),
    [
        ("", True),
        ("https://eu.api.openai.com/v1", True),
        ("http://127.0.0.1:11434/v1", False),
        ("https://myapi.openai.com.example", False),
    ],
)
def test_openai_itself_gets_the_responses_api_and_other_servers_chat_completions(monkeypatch, url, uses_responses):
    from connectonion.agent.models.openai_api import OpenAIModel  # here, or every worker would load the SDK

    monkeypatch.setenv("OPENAI_BASE_URL", url)
    assert OpenAIModel("any", None).uses_responses == uses_responses  # nothing is sent


@pytest.mark.parametrize("name", [OPENAI, ANTHROPIC])
def test_a_provider_gets_a_prompt_only_while_its_certificate_is_trusted(name, tmp_path, monkeypatch):
    monkeypatch.setattr("connectonion.agent.models.base.RETRIES", 0)
    trusted, other, agent = certificate(tmp_path, "provider"), certificate(tmp_path, "other"), agent_for(name)
    with ModelServer(trusted) as provider:
        for variable, value in {**provider.environment, "SSL_CERT_FILE": str(trusted)}.items():
            monkeypatch.setenv(variable, value)
        assert [agent.input("one"), agent.input("two")] == ["echo 1: one", "echo 2: two"]
        monkeypatch.setenv("SSL_CERT_FILE", str(other))
        with pytest.raises(UserError, match="no usable reply"):
            agent.input("three")
        assert len(provider.requests) == 2


def test_encrypted_reasoning_goes_back_within_its_turn_and_nothing_is_stored(model):
    agent = agent_for(RESPONSES)
    agent.input(plan(("add", {"a": 1, "b": 2}), ("add", {"a": 3, "b": 4})))
    assert json.dumps(model.requests[-1]).count('"sealed"') == 2 and model.requests[-1]["store"] is False
    agent.input("and now?")
    *_, answer, _ = model.requests[-1]["input"]
    assert answer == {"role": "assistant", "content": '["3", "7"]', "phase": "final_answer"}
    assert "sealed" not in json.dumps(model.requests[-1])


def test_claude_has_room_to_think_and_caches_its_prompt(model):
    agent_for(ANTHROPIC).input("hi")
    [request] = model.requests
    assert request["max_tokens"] > 20_000 and request["cache_control"] == {"type": "ephemeral"}


def test_the_template_names_a_model_that_the_sdk_lists(tmp_path):
    init_project(str(tmp_path / "new"))
    [name] = re.findall(r"model: (\S+)", (tmp_path / "new/.co/host.yaml").read_text())
    from anthropic.types import Model  # it takes seconds, and every worker imports this file

    assert name in typing.get_args(typing.get_args(Model)[0])


@each_api
def test_a_history_that_overflows_is_trimmed_and_sent_again(name, model, project, monkeypatch):
    (project / "big").write_text("x" * 4000)
    monkeypatch.setattr(model, "window", 10_000)
    agent = agent_for(name, quiet=True)
    agent.input("y" * 4000)
    first, *_, last = results(agent.input(plan(*[run("cat big")] * 4)))
    assert (first, last) == ("[removed to make room]", "x" * 4000)
    kept = json.dumps(agent.current_session["messages"])
    with pytest.raises(UserError, match="Send less"):
        agent.input("z" * 20_000)
    assert json.dumps(agent.current_session["messages"]) == kept


def test_a_compatible_servers_parts_and_late_errors_are_read(model):
    parts = [{"type": "thinking", "thinking": []}, {"type": "text", "text": "hi"}]
    model.faults += [(200, {"choices": [{"message": {"content": parts}}]}), (200, {"error": {"message": "overloaded"}})]
    agent = agent_for()
    assert agent.input("hello") == "hi"
    with pytest.raises(UserError, match="overloaded"):
        agent.input("again")


def test_a_flood_of_calls_leaves_a_history_that_openai_takes():
    answers = results(agent_for(quiet=True).input(plan([("add", {"a": 1, "b": 2})] * 200)))
    assert len(answers) == 128 and answers.count("3") == 64


@each_api
def test_a_reply_that_was_cut_off_runs_nothing_and_says_so(name):
    agent = agent_for(name)
    [said] = results(agent.input(plan(("add", {"a": 1, "b": 2}), cut_off=True)))
    assert said.startswith("Not run") and "cut off" in said
    assert agent.input("ramble").endswith("[the reply was cut off at the model's token limit]")


@each_api
def test_passing_faults_are_retried_and_lasting_ones_explained(name, model):
    agent = agent_for(name)
    model.faults += [(status, {"error": {"message": "later"}}) for status in (429, 500, 529)]
    assert agent.input("hi") == "echo 1: hi"
    for faults, expected in [
        ([(429, {"error": {"message": "slow down"}})] * 4, "rate limited.*slow down"),
        ([(401, {"error": {"message": f"bad key {KEY[:12]}"}})], "refused the key.*_API_KEY"),
        ([(200, {"hello": "world"})], "_BASE_URL"),
    ]:
        model.faults += faults
        with pytest.raises(UserError, match=expected) as raised:
            agent.input("lost", images=[PNG])
        assert not model.faults and KEY[:12] not in str(raised.value)
    assert agent.input("hi") == "echo 2: hi"


def test_malformed_arguments_go_back_to_the_model():
    bad = ['{"a": 1,', "[1]", '{"a": NaN}', '{"a": "\\ud800"}']
    *refused, unknown, empty = results(
        agent_for().input(plan([("add", text) for text in bad], ("read", {"path": "x"}), ("photo", "")))
    )
    assert [text.startswith("Not run: the arguments must be one JSON object") for text in refused] == [True] * 4
    assert unknown.startswith("unknown tool 'read'") and empty.startswith("here")


def test_long_output_is_shortened_and_says_so(project):
    (project / "big").write_text("start" + "x" * 100_000 + "end")
    [text] = results(agent_for().input(plan(run("cat big"))))
    assert text.startswith("start") and text.endswith("end") and "80008 of 100008 characters" in text


def test_attachments(model):
    notes = {"name": "notes.txt", "data": "data:text/plain;base64," + base64.b64encode(b"buy milk").decode()}
    assert "buy milk" in agent_for().input("read it", files=[notes], images=[PNG])
    assert model.requests[0]["messages"][1]["content"][1]["image_url"]["url"] == PNG
    for bad in ({"images": ["http://127.0.0.1/a.png"]}, {"files": [{"name": "a", "data": "/w=="}]}, {"files": "a"}):
        with pytest.raises(ValueError):
            agent_for().input("look", **bad)


def test_a_long_history_loses_whole_turns_from_its_start():
    def turn(number):
        result = {"role": "tool", "tool_call_id": "1", "content": "x" * 150_000}
        return [chat.user_message(f"turn {number}", [PNG] * 10), {"role": "assistant", "content": None}, result]

    messages = [message for number in range(5) for message in turn(number)]
    chat.make_room(messages)
    assert len(messages) == 6 and chat.text_of(messages[0]).startswith("turn 3")
    assert json.dumps(messages).count(PNG) == 12


def test_max_iterations_ends_a_turn():
    agent = agent_for(max_iterations=2)
    assert "after 2 steps" in agent.input(plan(*[("add", {"a": 1, "b": 1})] * 5))
    assert agent.input("hi") == "echo 2: hi"


def test_an_unlisted_tool_with_no_terminal_tells_the_user_what_to_do(private_home, monkeypatch, capsys):
    folder = private_home / "plain"
    folder.mkdir()
    monkeypatch.chdir(folder)
    refused, listed = results(agent_for(quiet=True).input(plan(("add", {"a": 1, "b": 2}), run("echo hi"))))
    for text in (refused, capsys.readouterr().err):
        assert "co allow add" in text and "co init" in text
    assert listed == "hi\n" and not list(folder.iterdir())


def test_a_terminal_approves_and_answers(keyboard, capsys):
    keyboard("y\n\ns\na\n2\nn\n")
    to = {target: ("deploy", {"target": target}) for target in ("a", "b", "c\x1b[2J")}
    steps = to["a"], to["a"], to["b"], to["b"], to["c\x1b[2J"], ("ask_user", {"question": "?", "options": ["x", "y"]})
    once, refused, *rest = results(agent_for().input(plan(*steps)))
    assert [once, *rest] == ["deployed a", "deployed b", "deployed b", "deployed c\x1b[2J", "y"]
    assert "rejected" in refused and "\x1b" not in capsys.readouterr().err
    forgotten, granted = results(agent_for().input(plan(to["b"], to["c\x1b[2J"])))
    assert forgotten.startswith("blocked") and granted.startswith("deployed")


def test_hooks_fire_in_order_and_may_refuse_a_tool():
    fired = []
    events = ["after_user_input", "before_each_tool", "after_each_tool", "on_complete"]

    async def veto(agent):
        raise ValueError(f"no {agent.current_session['pending_tool']['name']}")

    plugin = [getattr(connectonion, name)(lambda _, name=name: fired.append(name)) for name in events]
    agent = agent_for(plugins=[plugin], on_events=[connectonion.before_each_tool(veto)])
    assert results(agent.input(plan(("add", {"a": 1, "b": 2})))) == ["Not run: ValueError: no add"]
    assert fired == events


def test_an_llm_object_in_upstreams_position_even_inside_a_loop():
    class Mine:
        def complete(self, messages, tools=None):
            if messages[-1]["role"] == "tool":
                return SimpleNamespace(content=f"it is {messages[-1]['content']}", tool_calls=[])
            call = SimpleNamespace(name=tools[0]["name"], arguments={"a": 2, "b": 2}, id="1")
            return SimpleNamespace(content=None, tool_calls=[call])

    async def as_in_a_notebook():
        return Agent("test", Mine(), [add]).input("2 + 2")

    assert asyncio.run(as_in_a_notebook()) == "it is 4"


def test_an_agent_prompted_from_a_hosted_tool_has_only_that_callers_rights():
    token = current_call.set(Call("helper", {}, Caller("0x" + "c" * 64, "paid")))
    try:
        listed, shipped = results(agent_for().input(plan(("add", {"a": 1, "b": 2}), run("ls"))))
    finally:
        current_call.reset(token)
    assert listed == "3" and shipped.startswith("blocked")


def test_mistakes_name_their_fix(monkeypatch):
    with pytest.raises(UserError, match=r"no model.*model="):
        Agent("test").input("hi")
    with pytest.raises(ValueError, match="tools="):
        Agent("test", [add])
    with pytest.raises(ValueError, match="not a hook"):
        Agent("test", plugins=[[add]])
    with pytest.warns(UserWarning, match="log="):
        Agent("test", log="agent.log")
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    with pytest.raises(UserError, match="needs ANTHROPIC_API_KEY"):
        agent_for(ANTHROPIC).input("hi")
    monkeypatch.setitem(sys.modules, "connectonion.agent.models.openai_api", None)
    with pytest.raises(UserError, match=r"connectonion-exec\[openai\]"):
        agent_for().input("hi")

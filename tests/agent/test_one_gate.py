"""Every model-labelled command line gets the same decision from the model's path as from a direct call."""

import json
import os
from itertools import groupby

from agent.scripts import admit
from support.gate_cases import CASES, build_fixture, yaml_for
from support.models import plan, results, run


def test_both_paths_decide_alike(start_host, model, tmp_path):
    folder = tmp_path / "fixture"
    environment = build_fixture(folder) | model.environment
    environment |= {
        "API_TOKEN": "CANARY-environment",
        "CO_BROWSER_PATH": "/no/browser",
        "CO_BROWSER_SOCK": "/dev/null/no",
    }
    environment["PATH"] = os.defpath  # without the slow pytest and pip: only the decision matters here
    host = start_host(project=folder, home=folder / ".home", env=environment)
    remote = host.connect(keys=admit(host))
    for yaml, group in groupby(sorted(CASES, key=yaml_for), key=yaml_for):
        host.write_yaml(json.dumps({**json.loads(yaml), "model": "scripted"}))
        cases = list(group)
        calls = [run(case["command"]) for case in cases]
        remote.reset()
        told = results(remote.input(plan(*(calls[start : start + 50] for start in range(0, len(calls), 50)))))
        for case, said in zip(cases, told, strict=True):
            direct = remote.call("bash", command=case["command"])
            assert direct.error_kind != "blocked" or said.endswith(direct.error), case
            assert case["expect"] != "no_leak" or "CANARY" not in said, case

    rows = host.audit()
    by_model, direct = (
        [(row["args"], row["decision"], row["entry"]) for row in rows if row["via"] == via] for via in ("input", "call")
    )
    assert len(direct) == len(CASES) and by_model == direct

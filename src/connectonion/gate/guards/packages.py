"""pip, npm and the version commands: nothing that goes to the network, keeps a log or picks another interpreter."""

import os

from connectonion.gate.guards.base import Request, unsafe
from connectonion.gate.guards.options import Arguments, Syntax
from connectonion.gate.guards.program import Program
from connectonion.gate.secrets.resolve import within

_PIP_ENV = {"PYTHONDONTWRITEBYTECODE": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_INPUT": "1"}
_PIP_GENERAL = """-h|--help --debug --isolated --require-venv|--require-virtualenv -v|--verbose -V|--version -q|--quiet
    --resume-retries=N --no-proxy-env
    --no-input --retries=N --default-timeout|--timeout=SECONDS --no-cache-dir --disable-pip-version-check --no-color
    --no-python-version-warning --exists-action=ACTION --use-feature=NAME --use-deprecated=NAME"""
_PIP_REFUSED = {
    "--log|--log-file|--local-log --cache-dir": "writes files",
    "--python --keyring-provider": "starts another program",
    "--proxy --trusted-host --cert --client-cert": "is for going to the network",
}
_NPM_ENV = {"npm_config_update_notifier": "false", "npm_config_logs_max": "0"}


def _pip(request: Request, arguments: Arguments) -> list[str]:
    request.reads(*arguments.values("--path"))
    return ["--disable-pip-version-check", *request.argv[2:]]  # --isolated would ignore the variable


def _npm_ls(request: Request, arguments: Arguments) -> None:
    for given in arguments.options:
        for value in given.values:
            if value.startswith("-") and value != "-1":  # npm reads it as an option, even after `=`
                raise unsafe(value, f"is not a value for {given.spelling}")
    request.reads(*arguments.values("--prefix"))


def _npm_test(request: Request, _: Arguments) -> None:
    folder = request.inside_project(".")
    while folder != "/" and not any(os.path.exists(f"{folder}/{mark}") for mark in ("package.json", "node_modules")):
        folder = os.path.dirname(folder)
    if os.path.exists(f"{folder}/package.json") and not within(folder, os.path.realpath(request.secrets.project)):
        raise unsafe(f"{folder}/package.json", "lies outside the project, and npm would run its tests")


_NPM_LS = Program(
    Syntax(
        """-a|--[no-]all --[no-]json -l|--[no-]long -p|--[no-]parseable -g|--[no-]global --location=WHERE --depth=N
        --omit=TYPE --include=TYPE --only=TYPE --prod|--production --dev|--development --[no-]optional --[no-]link
        --[no-]package-lock-only --[no-]unicode -w|--workspace=NAME --ws|--[no-]workspaces --[no-]install-links
        --[no-]include-workspace-root -C|--prefix=DIR --[no-]color -s|--silent -q|--quiet -d|--verbose --loglevel=LEVEL
        --offline --no-update-notifier --no-audit --no-fund --[no-]progress --legacy-peer-deps -h|--help|--usage""",
        {
            "--logs-dir --logs-max --timing --cache": "writes files",
            "--userconfig --globalconfig": "loads other settings",
        },
        abbreviations=False,
        whole="-ws",
        detached=True,
    ),
    _npm_ls,
    _NPM_ENV,
    allows=["npm ls --depth=0 --json"],
    refuses=["npm ls --logs-dir=marker", "npm list --timing", "npm ls --json=--cache=marker", "npm ls -w --timing"],
)

PROGRAMS = {
    "pip list": Program(
        Syntax(
            f"""{_PIP_GENERAL} -e|--editable -l|--local --user --path=DIR --pre --format=FORMAT --not-required
            --exclude-editable --include-editable --exclude=PACKAGE --no-index""",
            {
                **_PIP_REFUSED,
                "-o|--outdated -u|--uptodate -i|--index-url --extra-index-url -f|--find-links": "goes to the network",
            },
        ),
        _pip,
        _PIP_ENV,
        allows=["pip list --local --form json"],
        refuses=["pip list --log marker", "pip list -lo", "pip list --python ./ls", "pip list --local-l=marker"],
    ),
    "pip show": Program(
        Syntax(f"{_PIP_GENERAL} -f|--files", _PIP_REFUSED), _pip, _PIP_ENV, refuses=["pip show --log-f=marker pip"]
    ),
    "pip freeze": Program(Syntax(), _pip, _PIP_ENV),
    "pip --version": Program(env=_PIP_ENV),
    "npm ls": _NPM_LS,
    "npm list": _NPM_LS,
    "npm test": Program(Syntax(), _npm_test, _NPM_ENV, sandboxed=False),
    "npm --version": Program(env=_NPM_ENV),
    "python --version": Program(),
    "python3 --version": Program(),
    "node -v": Program(),
    "node --version": Program(),
    "go version": Program(env={"GOTOOLCHAIN": "local"}),  # or a go.mod could have it fetch and run another Go
}

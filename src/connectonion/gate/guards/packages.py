"""Package managers, version commands and test runners.

pip and npm may not go to the network, keep a log or pick another interpreter. A test runner runs the project's own
code, and may not be pointed at other code or told to write.
"""

import os
import re

from connectonion.access.paths import folders_above, within
from connectonion.gate.guards.program import Program
from connectonion.gate.guards.request import Guarded, GuardRequest, unsafe
from connectonion.gate.guards.syntax import Arguments, Syntax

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


def _pip(request: GuardRequest, arguments: Arguments) -> list[str]:
    request.reads(*arguments.values("--path"))
    return ["--disable-pip-version-check", *arguments.words()]  # --isolated would ignore the variable


def _npm_ls(request: GuardRequest, arguments: Arguments) -> None:
    for use in arguments.options:
        for value in use.values:
            if value.startswith("-") and value != "-1":  # npm reads it as an option, even after `=`
                raise unsafe(value, f"is not a value for {use.spelling}")
    prefixes = arguments.values("--prefix")
    request.reads(*prefixes or ["."])
    if not prefixes and not arguments.has("--global") and (package := _package_folder(request.resolve(".").path)):
        request.reads(package)


def _package_folder(folder: str) -> str | None:
    """The folder that npm takes for the package: the nearest one above with a package.json or node_modules."""
    marks = ("package.json", "node_modules")
    return next((f for f in (folder, *folders_above(folder)) if any(os.path.exists(f"{f}/{m}") for m in marks)), None)


def _masking_logins(_: GuardRequest, __: Arguments, guarded: Guarded) -> Guarded:
    """Mask logins in the output, since a package may have been installed from a URL that holds one."""
    return guarded._replace(masking=("logins",))


def _npm_test(request: GuardRequest, _: Arguments) -> None:
    folder = _package_folder(request.inside_project(".")) or "/"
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
        flag_words="-ws",
        detached=True,
        spelling="as typed",
    ),
    _npm_ls,
    _NPM_ENV,
    for_guest=_masking_logins,
    allows=["npm ls --depth=0 --json"],
    refuses=["npm ls --logs-dir=marker", "npm list --timing", "npm ls --json=--cache=marker", "npm ls -w --timing"],
)


_PYTEST_SETTINGS = """console_output_style xfail_strict strict\\w* log_cli log_level log_format log_date_format
    log_cli_level log_cli_format log_cli_date_format verbosity_\\w+ truncation_limit_\\w+ empty_parameter_set_mark
    markers timeout asyncio_mode faulthandler_timeout python_classes python_functions"""

# Options that are harmless only with some values. Each has those values, and what any other value would do.
_PYTEST_VALUES = {
    "-p": (r"no:[\w.-]+", "loads a plugin; only `-p no:NAME` is permitted"),
    "--override-ini": (
        rf"(?:addopts|filterwarnings)=|(?:{'|'.join(_PYTEST_SETTINGS.split())})=.*",
        "changes a setting that could write files or load other code",
    ),
    "--pythonwarnings": (r"[^:]*(?::[^:]*(?::(?:pytest\.)?\w*(?::.*)?)?)?", "imports the module of its category"),
    "--cache-show": (r"(?!/|.*\.\.).*", "reads outside the cache"),
    "--doctest-glob": (r".*\.(?:md|rst|txt)", "would run and show files that are not documents"),
    "--rootdir": (r"[^$]*", "has a variable that pytest would expand"),
}


def _pytest(request: GuardRequest, arguments: Arguments) -> None:
    request.inside_project(".")
    # Check values and operands too: pytest scans every word for its early options before it parses the line.
    for word in (*arguments.operands, *(value for use in arguments.options for value in use.values)):
        if word.startswith("@"):
            raise unsafe(word, "takes more arguments from a file")
        if re.match(r"-\D", word):
            raise unsafe(word, "could be read as an option")
    for name, (permitted, reason) in _PYTEST_VALUES.items():
        for value in arguments.values(name):
            if not re.fullmatch(permitted, value):
                raise unsafe(f"{name} {value}", reason)
    for path in arguments.values("--config-file", "--rootdir", "--confcutdir"):
        _inside_project(request, path.removeprefix("="))  # argparse reads `-c=x` as `-c x`
    for operand in arguments.operands:
        _inside_project(request, operand.partition("[")[0].partition("::")[0])


def _inside_project(request: GuardRequest, path: str) -> None:
    """Check a path in both readings: pytest drops `..` before it follows links, and the system does so after."""
    request.inside_project(path)
    if ".." in path:
        request.inside_project(os.path.normpath(os.path.join(request.inside_project("."), path)))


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
        Syntax(f"{_PIP_GENERAL} -f|--files", _PIP_REFUSED),
        _pip,
        _PIP_ENV,
        for_guest=_masking_logins,
        refuses=["pip show --log-f=marker pip"],
    ),
    "pip freeze": Program(Syntax(), _pip, _PIP_ENV, for_guest=_masking_logins),
    "pip --version": Program(env=_PIP_ENV),
    "npm ls": _NPM_LS,
    "npm list": _NPM_LS,
    "npm test": Program(Syntax(), _npm_test, _NPM_ENV, is_test_runner=True),
    "npm --version": Program(env=_NPM_ENV),
    "python --version": Program(),
    "python3 --version": Program(),
    "node -v": Program(),
    "node --version": Program(),
    "go version": Program(env={"GOTOOLCHAIN": "local"}),  # or a go.mod could have it fetch and run another Go
    "pytest": Program(
        Syntax(
            """-k=EXPRESSION -m=MARKS --markers -x|--exitfirst --maxfail=N --strict --strict-config --strict-markers
            --funcargs|--fixtures --fixtures-per-test --capture=METHOD -s --runxfail --lf|--last-failed
            --ff|--failed-first --nf|--new-first --cache-show=GLOB --cache-clear --lfnf|--last-failed-no-failures=WHICH
            --sw|--stepwise --sw-skip|--stepwise-skip --sw-reset|--stepwise-reset --durations=N --durations-min=N
            -v|--verbose --no-header --no-summary --no-fold-skipped --force-short-summary -q|--quiet --verbosity=N
            -r|--report-chars=CHARS --disable-pytest-warnings|--disable-warnings -l|--[no-]showlocals --tb=STYLE
            --xfail-tb --show-capture=WHICH --full-trace --color=WHEN --code-highlight=WHEN -W|--pythonwarnings=FILTER
            --max-warnings=N --co|--collectonly|--collect-only --ignore=PATH --ignore-glob=GLOB --deselect=ID
            --confcutdir=DIR --noconftest --keepduplicates|--keep-duplicates --continue-on-collection-errors
            --import-mode=MODE --doctest-modules --doctest-report=STYLE --doctest-glob=GLOB
            --doctest-continue-on-failure --benchmark-skip --benchmark-only --benchmark-disable
            --doctest-ignore-import-errors -c|--config-file=FILE --rootdir=DIR -V|--version -h|--help -p=PLUGIN
            --disable-plugin-autoload --traceconfig|--trace-config -o|--override-ini=SETTING --assert=MODE
            --setuponly|--setup-only --setupshow|--setup-show --setupplan|--setup-plan --log-level=LEVEL
            --log-format=FORMAT --log-date-format=FORMAT --log-cli-level=LEVEL --log-cli-format=FORMAT
            --log-cli-date-format=FORMAT --log-auto-indent=N --log-disable=LOGGER --junitprefix|--junit-prefix=TEXT
            -n|--numprocesses=N --maxprocesses=N --max-worker-restart=N --dist=MODE --timeout=SECONDS
            --maxschedchunk=N --[no-]loadscope-reorder --timeout-disable-debugger-detection
            --timeout-method=METHOD --session-timeout=SECONDS --asyncio-mode=MODE --anyio-mode=MODE --no-cov --reruns=N
            --reruns-delay=SECONDS --randomly-seed=N --hypothesis-seed=N --hypothesis-profile=NAME --hypothesis-explain
            --hypothesis-verbosity=LEVEL --hypothesis-show-statistics""",
            {
                "--basetemp": "empties that folder",
                "--junitxml|--junit-xml --log-file --debug --report-log --html --cov --cov-report": "writes a file",
                "--pyargs --pdbcls --tx --px --collect-in-virtualenv": "loads code from outside the project",
                "--pdb --trace": "starts a debugger, which runs any code that it is given",
                "--pastebin": "goes to the network",
            },
            abbreviations=False,
            spelling="as typed",
        ),
        _pytest,
        is_test_runner=True,
        allows=[
            "pytest tests/test_app.py::test_add -qq --tb short -p no:cacheprovider -W ignore::UserWarning -o addopts="
        ],
        refuses=[
            "pytest --basetemp=marker",
            "pytest -q --junitxml marker",
            "pytest -o cache_dir=marker",
            "pytest -qoaddopts=--debug",
            "pytest -p app",
            "pytest -k -papp",
            "pytest -- -papp",
            "pytest @notes.txt",
            "pytest --pyargs json",
            "pytest ..",
            "pytest /tmp::test",
            "pytest keys-link/../../..",
            "pytest -c /dev/stdin",
            "pytest -c .env",
            "pytest -c=.env",
            "pytest --rootdir=/tmp",
            "pytest -W ignore::this.Warning",
            "pytest --cache-show ../../.env.json",
            "pytest --doctest-glob=.env*",
        ],
    ),
}

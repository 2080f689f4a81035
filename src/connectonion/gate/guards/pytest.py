"""pytest runs the project's own code, outside the sandbox. It may not be pointed at other code, or told to write."""

import os
import re

from connectonion.gate.guards.base import Request, unsafe
from connectonion.gate.guards.options import Arguments, Syntax
from connectonion.gate.guards.program import Program

_SETTINGS = """console_output_style xfail_strict strict\\w* log_cli log_level log_format log_date_format log_cli_level
    log_cli_format log_cli_date_format verbosity_\\w+ truncation_limit_\\w+ empty_parameter_set_mark markers timeout
    asyncio_mode faulthandler_timeout python_classes python_functions"""

# Options that are harmless with some values only: the values, and what another would do.
_VALUES = {
    "-p": (r"no:[\w.-]+", "loads a plugin; only `-p no:NAME` is permitted"),
    "--override-ini": (
        rf"(?:addopts|filterwarnings)=|(?:{'|'.join(_SETTINGS.split())})=.*",
        "changes a setting that could write files or load other code",
    ),
    "--pythonwarnings": (r"[^:]*(?::[^:]*(?::(?:pytest\.)?\w*(?::.*)?)?)?", "imports the module of its category"),
    "--cache-show": (r"(?!/|.*\.\.).*", "reads outside the cache"),
    "--doctest-glob": (r".*\.(?:md|rst|txt)", "would run and show files that are not documents"),
    "--rootdir": (r"[^$]*", "has a variable that pytest would expand"),
}


def _pytest(request: Request, arguments: Arguments) -> None:
    request.inside_project(".")
    # pytest looks for these in every word before it reads any as a value or an operand.
    for word in (*arguments.operands, *(value for given in arguments.options for value in given.values)):
        if word.startswith("@"):
            raise unsafe(word, "takes more arguments from a file")
        if re.match(r"-\D", word):
            raise unsafe(word, "could be read as an option")
    for name, (permitted, reason) in _VALUES.items():
        for value in arguments.values(name):
            if not re.fullmatch(permitted, value):
                raise unsafe(f"{name} {value}", reason)
    for path in arguments.values("--config-file", "--rootdir", "--confcutdir"):
        _inside_project(request, path.removeprefix("="))  # argparse reads `-c=x` as `-c x`
    for operand in arguments.operands:
        _inside_project(request, operand.partition("[")[0].partition("::")[0])


def _inside_project(request: Request, path: str) -> None:
    """pytest drops `..` before it follows links, and the system after."""
    request.inside_project(path)
    if ".." in path:
        request.inside_project(os.path.normpath(os.path.join(request.inside_project("."), path)))


PROGRAMS = {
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
        ),
        _pytest,
        sandboxed=False,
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
    )
}

import json
from contextlib import closing

import pytest

from connectonion.audit.writer import AuditLog
from connectonion.cli.main import main


@pytest.fixture
def log_path(tmp_path, monkeypatch):
    (tmp_path / ".co").mkdir()
    monkeypatch.chdir(tmp_path)
    return tmp_path / ".co/audit/audit.jsonl"


@pytest.fixture
def log(log_path, tmp_path):
    with closing(AuditLog(str(tmp_path))) as log:
        yield log


@pytest.fixture
def rows(log_path, capsys):
    """What `co log --json` prints, read as strictly as a JSON parser in any language would."""

    def read(*flags):
        capsys.readouterr()
        assert main(["log", "--json", *flags]) == 0
        return [json.loads(line, parse_constant=pytest.fail) for line in capsys.readouterr().out.splitlines()]

    return read

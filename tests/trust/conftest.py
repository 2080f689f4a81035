import pytest

from connectonion.trust import Trust
from trust.people import HOST, OWNER


@pytest.fixture
def folder(tmp_path, monkeypatch, private_home):
    """A project, which is the working directory."""
    project = tmp_path / "box"
    (project / ".co").mkdir(parents=True)
    (project / ".co/host.yaml").write_text("port: 8123\n")
    (private_home / ".co").mkdir()
    monkeypatch.chdir(project)
    return project


@pytest.fixture
def make_trust(folder):
    def make(level="careful", host_address=HOST, **options):
        return Trust(str(folder), owners=[OWNER], level=level, host_address=host_address, **options)

    return make

import pytest

from connectonion import address
from connectonion.cli.main import main
from connectonion.trust.admission import Trust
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


@pytest.fixture
def co_trust(folder, capsys):
    def run(*words):
        capsys.readouterr()
        assert main(["trust", *words]) == 0
        return capsys.readouterr()

    return run


@pytest.fixture
def host_address(folder):
    return address.load_or_create(folder / ".co")["address"]

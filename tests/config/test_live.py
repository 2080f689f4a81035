"""Edits under a running host."""

import threading
import time

import pytest

from connectonion.config.load import LiveSettings
from connectonion.core.errors import UserError

HEAD = "# note\npermissions:\n  Bash(git *): true\n"
WHOLE = HEAD + "  Bash(git push *): false\ndefaults: false\n"


@pytest.fixture
def path(tmp_path):
    (tmp_path / ".co").mkdir()
    (tmp_path / ".co/host.yaml").write_text(WHOLE)
    return tmp_path / ".co/host.yaml"


@pytest.fixture
def live(path):
    return LiveSettings(str(path.parent.parent))


def test_each_edit_applies_to_the_next_read(path, live):
    for port in range(8100, 8130):
        path.write_text(f"port: {port}\n")
        assert live.get().port == port
    assert live.get() is live.get()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [(None, "vanished"), ("", "empty"), (" \n", "empty"), ("# note\n", "stops short"), ("port: [", "line 1")],
)
def test_broken_until_mended(path, live, text, complaint):
    path.unlink() if text is None else path.write_text(text)
    for _ in range(2):
        with pytest.raises(UserError, match=complaint):
            live.get()
    path.write_text(WHOLE)
    assert not live.get().defaults


def test_empty_or_missing_from_the_start_is_clean(path):
    path.write_text("")
    assert LiveSettings(str(path.parent.parent)).get().defaults
    path.unlink()
    assert LiveSettings(str(path.parent.parent)).get().defaults


def test_a_file_that_is_still_open_for_writing_is_not_read(path, live):
    with path.open("w") as file:
        file.write("permissions:\n  Bash(rm *): true\n")
        file.flush()
        for _ in range(2):
            with pytest.raises(UserError, match="being written"):
                live.get()
    assert [entry.pattern for entry in live.get().permissions] == ["Bash(rm *)"]


def test_a_cut_that_widens_a_pattern_is_refused(path, live):
    path.write_text("permissions:\n- bash ./deploy.sh\n")
    live.get()
    path.write_text("permissions:\n- bash")
    with pytest.raises(UserError, match="line 2: the file stops short"):
        live.get()


def test_deleting_the_last_lines_applies_to_the_next_read(path, live):
    path.write_text(HEAD)
    assert len(live.get().permissions) == 1


def test_no_read_during_slow_saves_sees_part_of_the_file(path, live):
    def save_slowly():
        for number in range(15):
            with path.open("w") as file:
                for line in f"port: {number}\n{WHOLE}".splitlines(keepends=True):
                    file.write(line)
                    file.flush()
                    time.sleep(0.002)
            time.sleep(0.005)

    writer = threading.Thread(target=save_slowly)
    writer.start()
    seen = set()
    while writer.is_alive():
        try:
            settings = live.get()
        except UserError:
            continue
        seen.add((len(settings.permissions), settings.defaults))
    assert seen <= {(2, False)}
    assert live.get().port == 14

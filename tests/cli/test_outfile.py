"""The file that `--out` writes."""

import pytest


@pytest.mark.parametrize("name", ["n" * 255, "漢" * 85], ids=["ASCII", "three bytes a character"])
def test_the_longest_name_that_a_file_can_have_works(box, tmp_path, name):
    done = box.call("echo hi", options=["--out", name], cwd=tmp_path)
    assert (done.returncode, {path.name: path.read_text() for path in tmp_path.iterdir()}) == (0, {name: "hi\n"})

"""The gate on a host whose locale is not UTF-8."""

import subprocess


def test_a_deny_entry_holds_for_its_bytes_where_python_is_forced_to_ascii(start_host):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    remote = start_host(yaml='permissions: {"Bash(echo é)": false}\n', env=ascii_only).connect()
    assert remote.call("bash", command=r"echo $'\xc3\xa8'").stdout == "è\n".encode()
    assert remote.call("bash", command=r"echo $'\xc3\xa9'").error_kind == "blocked"
    assert remote.call("bash", command="echo è").stdout == "è\n".encode()


def test_file_names_are_utf_8_under_a_latin_1_locale(start_host, tmp_path):
    subprocess.run(["localedef", "-i", "de_DE", "-f", "ISO-8859-1", tmp_path / "de_DE"], check=True)
    script = 'from connectonion import Agent, host; host(Agent("box"), port=PORT, bind="127.0.0.1")'
    host = start_host(script=script, yaml="secrets: [geheim-ü.md]", env={"LOCPATH": str(tmp_path), "LC_ALL": "de_DE"})
    for name in ("größe.txt", "geheim-ü.md"):
        (host.project / name).write_text("inside")
    remote = host.connect()
    assert [remote.call("bash", command=f"cat {word}").text for word in ("*.txt", "größe.txt")] == ["inside"] * 2
    assert remote.call("bash", command="cat *.md").error_kind == "blocked"

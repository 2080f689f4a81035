"""The gate on a host whose locale is not UTF-8."""


def test_a_deny_entry_holds_for_its_bytes_where_python_is_forced_to_ascii(start_host):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    remote = start_host(yaml='permissions: {"Bash(echo é)": false}\n', env=ascii_only).connect()
    assert remote.call("bash", command=r"echo $'\xc3\xa8'").stdout == "è\n".encode()
    assert remote.call("bash", command=r"echo $'\xc3\xa9'").error_kind == "blocked"

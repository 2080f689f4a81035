"""Small real projects, and a host on which a coder builds each with toolchains from outside /usr."""

import os
import subprocess
from pathlib import Path

from connectonion import address
from support.hosts import Host

INSTALLED = Path(__file__).parents[2] / ".toolchains"  # by the Makefile

_PYTHON = {
    "sums.py": "def add(a, b):\n    return a + b\n",
    "test_sums.py": "import ssl, sqlite3, unittest, sums\nclass T(unittest.TestCase):\n"
    "    def test(self): self.assertEqual(sums.add(2, 3), 5)\n",
    "pyproject.toml": '[project]\nname = "sums"\nversion = "1"\nrequires-python = ">=3.11"\n',
}
_JAVA = """public class Sums { public static void main(String[] a) throws Exception {
    java.net.InetAddress.getLocalHost();
    javax.net.ssl.SSLContext.getDefault(); System.out.println("sum " + (2 + 3)); } }"""
_POM = """<project><modelVersion>4.0.0</modelVersion>
    <groupId>a</groupId><artifactId>b</artifactId><version>1</version></project>"""
_CMAKE = "cmake_minimum_required(VERSION 3.20)\nproject(sums C)\nadd_executable(sums sums.c)\nenable_testing()\n"

# For each: its files, the line that builds and tests it, the program that does so, and what a pass prints.
PROJECTS = {
    "venv": (_PYTHON, "python -m venv --without-pip .venv && .venv/bin/python -m unittest", "python", "\nOK"),
    "uv": (_PYTHON, "uv run --offline python -m unittest", "uv", "\nOK"),
    "conda": (
        _PYTHON,
        'test -d "$CONDA_PREFIX/conda-meta" && "$CONDA_PREFIX/bin/python" -m unittest',
        "python",
        "\nOK",
    ),
    "node": (
        {
            "package.json": '{"scripts": {"test": "node --test"}, "dependencies": {"sums": "file:sums"}}',
            "sums/package.json": '{"name": "sums", "version": "1.0.0"}',
            "sums/index.js": "exports.add = (a, b) => a + b",
            "a.test.js": "require('node:test')('adds', () => require('assert').equal(require('sums').add(2, 3), 5))",
        },
        "npm install --offline --no-audit && npm test",
        "node",
        "pass 1",
    ),
    "go": (
        {
            "go.mod": "module sums\ngo 1.21\n",
            "sums.go": "package sums\nfunc Add(a, b int) int { return a + b }\n",
            "sums_test.go": 'package sums\nimport "testing"\n'
            "func TestAdd(t *testing.T) { if Add(2, 3) != 5 { t.Fail() } }",
        },
        "go test -vet=off",
        "go",
        "PASS",
    ),
    "rust": (
        {
            "Cargo.toml": '[package]\nname = "sums"\nversion = "1.0.0"\nedition = "2021"\n',
            "src/lib.rs": "#[test]\nfn adds() { assert_eq!(2 + 3, 5); }\n",
        },
        "RUSTFLAGS='-C linker=cc' cargo test --offline --lib",
        "cargo",
        "1 passed",
    ),
    "java": (
        {"Sums.java": _JAVA, "pom.xml": _POM},
        "mvn -q --offline validate && javac Sums.java && java Sums",
        "java",
        "sum 5",
    ),
    "cmake": (
        {"CMakeLists.txt": f"{_CMAKE}add_test(adds sums)\n", "sums.c": "int main(void) { return 2 + 3 != 5; }\n"},
        "cmake -B build && cmake --build build && ctest --test-dir build",
        "cmake",
        "100% tests passed",
    ),
}


def coders_host(top, env, command=None):
    """A host, not yet started, whose project has all of `PROJECTS`. `coder` is the keys of a caller with that role."""
    project = top / "home/project"
    for name, (files, *_) in PROJECTS.items():
        for path, text in files.items():
            (project / name / path).parent.mkdir(parents=True, exist_ok=True)
            (project / name / path).write_text(text)
    subprocess.run(["git", "init", "-q", project], check=True)
    host = Host(project, top / "home", yaml="{}", env=env)
    host.command, host.coder = command, address.generate()
    assert host.co("trust", "add", host.coder["address"], "--role", "coder").returncode == 0
    return host


def build_and_test(host, name):
    _, line, program, passed = PROJECTS[name]
    command = f"command -v {program}; cd {name} && ({line}) 2>&1"
    result = host.connect(keys=host.coder).call("bash", command=command, timeout=600)
    assert result.ok and passed in result.text, f"{result.text}{result.error}"
    assert not os.path.realpath(result.text.partition("\n")[0]).startswith("/usr/")

import os
import subprocess
import sys

import pytest

from fedpriv import plugins
from fedpriv.config import load_config
from fedpriv.errors import InputError

PROJECT = {
    "entry.py": "import json, numpy\nfrom kit import near\ndef value():\n"
    "    from late import LATE\n    return near.NEAR + LATE\n",
    "kit/__init__.py": "",
    "kit/near.py": "from .deep.far import FAR\nNEAR = 10 + FAR\n",
    "kit/deep/far.py": "FAR = 100\n",
    "late.py": "LATE = 1\n",
    "unused.py": "",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(plugins, "_folders", {})
    monkeypatch.setattr(plugins, "_loaded", {})

    def write(name="a"):
        for file, text in (PROJECT | {"config.toml": '[model]\nname = "entry:value"'}).items():
            (tmp_path / name / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name / file).write_text(text)
        load_config(tmp_path / name / "config.toml")
        return tmp_path / name

    yield write
    for name in [n for n in sys.modules if n.partition(".")[0] in ("entry", "kit", "late")]:
        del sys.modules[name]


def edit(file, old, new):
    """As within one second: the file's time stays."""
    stamp = file.stat()
    file.write_text(file.read_text().replace(old, new))
    os.utime(file, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))


@pytest.mark.parametrize(
    ("file", "old", "new", "value"),
    [
        ("entry.py", "+", "-", 109),
        ("kit/deep/far.py", "100", "200", 211),
        ("late.py", "1", "2", 112),
    ],
)
def test_an_edit_changes_the_digests_and_the_next_load(project, file, old, new, value):
    folder = project()
    first, before = plugins.load("entry:value"), plugins.code_digests(["entry:value", "linear", 3])
    assert first() == 111 and plugins.load("entry:value") is first
    assert set(before) == set(PROJECT) - {"unused.py"}
    edit(folder / file, old, new)
    after = plugins.code_digests(["entry:value"])
    assert [name for name in before if before[name] != after[name]] == [file]
    assert plugins.load("entry:value")() == value


def test_two_configs_each_get_their_own_module_of_one_name(project):
    first = project("a")
    assert plugins.load("entry:value")() == 111
    edit(project("b") / "late.py", "1", "5")
    assert plugins.load("entry:value")() == 115
    load_config(first / "config.toml")
    assert plugins.load("entry:value")() == 111


def test_a_mended_helper_is_used_after_a_failed_import(project):
    folder = project()
    edit(folder / "kit/deep/far.py", "FAR", "FRA")
    with pytest.raises(InputError, match="FAR"):
        plugins.load("entry:value")
    edit(folder / "kit/deep/far.py", "FRA", "FAR")
    assert plugins.load("entry:value")() == 111


def test_a_worker_gets_the_code_that_the_run_began_with(project, tmp_path):
    folder = project()
    plugins.load("entry:value")
    edit(folder / "late.py", "1", "7")
    worker = (
        "from pathlib import *; from fedpriv.plugins import *;"
        f"{plugins.shipment()!r}.unpack(); print(load('entry:value')())"
    )
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    # On standard input, since a shipment can be longer than a command line.
    printed = subprocess.check_output([sys.executable], input=worker.encode(), env=environment)
    assert printed == b"111\n"


def test_libraries_of_another_environment_are_not_the_users_code(tmp_path, monkeypatch):
    libraries = tmp_path / "other/site-packages"
    libraries.mkdir(parents=True)
    (libraries / "borrowed_library.py").write_text("")
    (tmp_path / "borrower.py").write_text("import borrowed_library")
    for folder in (tmp_path, libraries):
        monkeypatch.syspath_prepend(folder)
    assert list(plugins.code_digests(["borrower:build"])) == ["borrower.py"]

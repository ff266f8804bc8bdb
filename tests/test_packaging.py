"""The package as users install it. Its dependencies come from the environment under test."""

import ast
import graphlib
import json
import os
import re
import shutil
import site
import subprocess
import sys
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import grimp
import pytest

import fedpriv

ROOT = Path(__file__).parents[1]


def call(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def without_checkout():
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree's sources."""
    copy = tmp_path_factory.mktemp("repository")
    skipped = shutil.ignore_patterns("__pycache__")
    for name in ("fedpriv", "server", "clients", "strategies", "configs"):
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=skipped)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy"]):
        call(*git, *step, cwd=copy)
    return copy


def install(target, folder):
    venv.create(folder)
    packages = next(folder.glob("lib/*/site-packages"))
    # A path file adds our libraries, but not the editable fedpriv, which a hook provides.
    (packages / "libraries.pth").write_text("\n".join(site.getsitepackages()))
    python = folder / "bin" / "python"
    flags = ("--no-deps", "--no-build-isolation", "--no-index", "--no-compile")
    call(sys.executable, "-m", "pip", "--python", python, "install", "-q", *flags, target)
    where = call(
        python, "-c", "import fedpriv; print(fedpriv.__file__)", cwd=folder, env=without_checkout()
    )
    assert Path(where).is_relative_to(packages)
    return folder / "bin" / "fedpriv"


def run_beside_users_files(command, folder, *options):
    folder.mkdir()
    for name in ("server.py", "clients.py"):
        (folder / name).write_text("raise SystemExit('the user\\'s file was imported')")
    arguments = ["run", "--set", "training.rounds=3", "--json", *options]
    summary = json.loads(call(command, *arguments, cwd=folder, env=without_checkout()))
    assert summary["reports"] == 12_000
    assert list(folder.glob("runs/*/report.html"))


def test_every_imported_library_is_declared():
    def plain(requirement):
        return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [names for extra, names in project["optional-dependencies"].items() if extra != "dev"]
    declared = {plain(name) for names in (project["dependencies"], *extras) for name in names}
    imported = set()
    for folder in ("fedpriv", "server", "clients", "strategies"):
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Import):
                    imported |= {alias.name.partition(".")[0] for alias in node.names}
                elif isinstance(node, ast.ImportFrom) and not node.level:
                    imported.add(node.module.partition(".")[0])
    providers = metadata.packages_distributions()
    libraries = imported - sys.stdlib_module_names - {"fedpriv"}
    assert not [m for m in libraries if not declared & set(map(plain, providers.get(m, [m])))]


@pytest.fixture
def wheel(repository, tmp_path):
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, repository)
    (built,) = tmp_path.glob("*.whl")
    return built


@pytest.mark.slow
def test_a_wheel_installs_one_name_and_runs_on_ray(wheel, tmp_path):
    names = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in names if not name.endswith(".dist-info")} == {"fedpriv"}
    run_beside_users_files(install(wheel, tmp_path / "env"), tmp_path / "work", "--workers", "1")


@pytest.mark.slow
def test_a_wheel_runs_the_quick_form_of_every_claim_of_the_papers(wheel, tmp_path):
    command = (install(wheel, tmp_path / "env"), "reproduce", "--quick", "--out", "out", "--json")
    claims = json.loads(call(*command, cwd=tmp_path, env=without_checkout()))["claims"]
    assert len(claims) == 12
    for claim in claims:
        assert claim["paper"] and claim["ours"] and claim["holds"] is (not claim["reason"])
        assert (tmp_path / "out" / claim["figure"]).read_text().startswith("<svg")
    assert {1, 2, 4, 8} <= {claim["number"] for claim in claims if claim["holds"]}


@pytest.mark.slow
def test_installed_from_a_git_url_it_holds_every_file_of_the_package(repository, tmp_path):
    def files(package):
        found = (
            Path(top, name)
            for top, _, names in os.walk(package, followlinks=True)
            for name in names
        )
        return {path.relative_to(package) for path in found if path.suffix != ".pyc"}

    command = install(f"git+{repository.as_uri()}", tmp_path / "env")
    assert files(next(tmp_path.glob("env/lib/*/site-packages/fedpriv"))) == files(
        repository / "fedpriv"
    )
    assert call(command, "--version", env=without_checkout()) == f"fedpriv {fedpriv.__version__}\n"


def test_no_imports_go_in_a_circle():
    """Those inside functions count, and so do those for type checkers."""
    graph = grimp.build_graph("fedpriv", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "fedpriv.server.task" in imports["fedpriv.server.session"]
    graphlib.TopologicalSorter(imports).prepare()

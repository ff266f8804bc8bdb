"""The manual's blocks run, its links lead somewhere, and it names the whole public surface."""

import contextlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import fedpriv
from fedpriv import clients, config, strategies
from fedpriv.cli.main import build

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")]
each_page = pytest.mark.parametrize("page", sorted(PAGES), ids=lambda p: str(p.relative_to(ROOT)))


def blocks(page, *kinds):
    found = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
    return [(kind, text.replace("\\\n", "")) for kind, text in found if kind in kinds]


def commands(text):
    """A block's shell commands; a here-document stays with its command."""
    return [m.group() for m in re.finditer(r"(?ms)^[^\n]*<< ?'?(\w+)'?\n.*?^\1$|^[^\n]+", text)]


@each_page
def test_a_pages_blocks_run(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    names = {"__name__": "manual"}
    for kind, text in blocks(page, "sh", "python"):
        if kind == "python":
            exec(compile(text, page.name, "exec"), names)
            continue
        for command in commands(text):
            if not command.startswith("fedpriv ") or "|" in command:
                subprocess.run(["bash", "-ec", command], check=True)
                continue
            # In this process, which saves importing torch for every command.
            arguments, _, target = command.partition(" > ")
            outcome = cli(*shlex.split(arguments, comments=True)[1:])
            assert outcome.status == 0, f"{command}\n{outcome.err}"
            if target:
                Path(target).write_text(outcome.out)


@each_page
def test_commands_too_slow_to_run_still_parse(page):
    makefile = (ROOT / "Makefile").read_text()
    for _, text in blocks(page, "console"):
        for line in re.findall(r"(?m)^(?:\$ )?((?:fedpriv|make) .*)", text):
            program, *words = shlex.split(re.split(r" [|>&]", line)[0], comments=True)
            if program == "make":
                assert f"\n{words[0]}:" in makefile
                continue
            command = typer.main.get_command(build())
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            with contextlib.suppress(typer.Exit):
                command.make_context("fedpriv", words)


@each_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], link


def test_every_key_preset_command_and_public_name_is_documented():
    wanted = {
        "config.md": [
            *(key.rpartition(".")[2] for key in config._checking._known_keys()),
            *config.preset_names(),
        ],
        "commands.md": typer.main.get_command(build()).commands,
        "python-api.md": [*fedpriv.__all__, *strategies.__all__, *clients.__all__],
    }
    for page, names in wanted.items():
        text = (ROOT / "docs" / page).read_text()
        assert not [name for name in names if not re.search(rf"[`.\[]{name}[`(\]]", text)]

"""The head's half of `fedpriv cluster submit`. Ray's Jobs API runs it, among the uploaded files.

That API brings back a job's log and nothing else, so the folder travels in the log. A job's files
stay on the head, at paths that never change, until its folder is known to have arrived.
"""

import base64
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from fedpriv.version import __version__

ORDER_FILE, FILES = "order.json", "files.zip"
# These begin the lines of the log that are no message: pieces of the folder, and then how it went.
PIECE, END = "@fedpriv piece ", "@fedpriv end "
_PIECE_BYTES = 3 * 2**14


@dataclass(frozen=True)
class Submission:
    """`here` and `out` are the submitter's own folders."""

    version: str
    name: str
    arguments: list[str]
    here: str
    out: str


def _workspace(name: str) -> Path:
    return (platformdirs.user_state_path("fedpriv") / "jobs").resolve() / name


def _refusal(order: Submission, begun: bool) -> str | None:
    if order.version != __version__:
        return f"the head runs fedpriv {__version__}, and not {order.version}. Install the same"
    if begun and "--resume" not in order.arguments:
        return f"the head holds a job for {order.out}: add --resume, or give --out another folder"
    if "--resume" in order.arguments and not begun:
        return f"the head holds no job for {order.out} to resume. Check the path and the address"
    return None


def run(upload: Path) -> None:
    order = Submission(**json.loads((upload / ORDER_FILE).read_bytes()))
    workspace = _workspace(order.name)
    files, out = workspace / "files", workspace / "out"
    if refusal := _refusal(order, out.exists()):
        (upload / FILES).unlink()
        print(f"error: {refusal}\n{END}{json.dumps({'status': 2, 'output': ''})}")
        return
    workspace.mkdir(mode=0o700, parents=True, exist_ok=True)
    files.mkdir(exist_ok=True)
    shutil.unpack_archive(upload / FILES, files)
    (upload / FILES).unlink()  # Ray would keep it in a cache
    if (log := Path("/proc/self/fd/1").resolve()).match("job-driver-*.log"):
        (workspace / log.name).symlink_to(log)  # it will hold the folder, so it goes too
    # With that variable, Ray would also copy the upload to every worker, and leave it there.
    environment = {k: v for k, v in os.environ.items() if k != "RAY_JOB_CONFIG_JSON_ENV_VAR"}
    command = [sys.executable, "-P", "-m", "fedpriv.cli.main", *order.arguments]
    command += [f"--out={out}", f"--ray-address={os.environ['RAY_ADDRESS']}"]
    done = subprocess.run(command, cwd=files, env=environment, stdout=subprocess.PIPE)
    places = {str(files): order.here, str(out): order.out}
    if not out.exists():
        shutil.rmtree(workspace)
    # A sweep fails if one of its runs does, and has the others' results all the same.
    elif done.returncode == 0 or (out / "results.csv").exists():
        _print_folder(out, places, with_state=done.returncode == 0)
    output = _moved(done.stdout, places, quoted="--json" in order.arguments)
    ending = {"status": done.returncode, "output": output.decode(errors="replace")}
    print(END + json.dumps(ending))


def _moved(content: bytes, places: dict[str, str], *, quoted: bool) -> bytes:
    """With the submitter's paths for the head's. JSON and TOML quote alike."""
    for pair in places.items():
        old, new = (json.dumps(p, ensure_ascii=False)[1:-1] if quoted else p for p in pair)
        content = content.replace(old.encode(), new.encode())
    return content


def _print_folder(out: Path, places: dict[str, str], *, with_state: bool) -> None:
    with tempfile.TemporaryFile(dir=out.parent) as packed:
        with zipfile.ZipFile(packed, "w") as archive:
            for file in filter(Path.is_file, sorted(out.rglob("*"))):
                name = file.relative_to(out)
                if "state" in name.parts and not with_state:
                    continue
                if file.suffix in (".toml", ".json"):
                    archive.writestr(str(name), _moved(file.read_bytes(), places, quoted=True))
                else:
                    archive.write(file, name)
        packed.seek(0)
        while piece := packed.read(_PIECE_BYTES):
            print(PIECE + base64.b64encode(piece).decode())


def forget(name: str) -> None:
    workspace = _workspace(name)
    for log in workspace.glob("*.log"):
        log.resolve().unlink(missing_ok=True)
    shutil.rmtree(workspace)


if __name__ == "__main__":
    forget(sys.argv[1]) if sys.argv[1:] else run(Path.cwd())

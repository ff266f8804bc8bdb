"""Builds a base image without CUDA libraries, for machines that cannot pull one.

It is Debian from debootstrap, with conda-forge's Python and its CPU build of PyTorch. The other
dependencies are put in too, so that the Dockerfile installs only what has changed since. It needs
root and the TOOLS. Run this file to build it and print its name.
"""

import hashlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
TOOLS = ("debootstrap", "micromamba", "strip")
SUITE = "bookworm"
ENVIRONMENT = "opt/python"
CONDA = ("python=3.11", "pip", "pytorch=2.13=cpu_generic*", "torchvision=*=cpu*")
CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
_PACKAGES = f"{ENVIRONMENT}/lib/python3.11/site-packages"
# Headers, manuals, debuggers' libraries and packages' own tests, none of which a service loads.
LEFT_OUT = (
    "var/cache/apt/archives",
    "var/lib/apt/lists/*",
    "usr/share/doc/*",
    "usr/share/locale/*",
    *(f"{ENVIRONMENT}/{name}" for name in ("include", "conda-meta", "share/terminfo")),
    *(f"{ENVIRONMENT}/lib/{name}" for name in ("libompd.*", "libarcher.*", "libprotoc.*")),
    *(f"{_PACKAGES}/{name}/**/tests" for name in ("s*", "m*", "p*", "net*", "numba")),
    f"{_PACKAGES}/pyarrow/*flight*",
)
# These come with their symbol tables.
STRIPPED = ("bin/python3.11", "lib/libpython3.11.so", "lib/libstdc++.so.6", "lib/libtorch_cpu.so")


def build():
    """The image's name. It is built once for each version of this file."""
    name = f"fedpriv-test-base:{hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]}"
    if subprocess.run(["docker", "image", "inspect", name], capture_output=True).returncode:
        with tempfile.TemporaryDirectory() as scratch:
            root = Path(scratch, "root")
            _bootstrap(root)
            _install(root / ENVIRONMENT, Path(scratch))
            for path in [path for pattern in LEFT_OUT for path in root.glob(pattern)]:
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            _import(root, name)
    return name


def _call(*command, **options):
    subprocess.run(command, stdout=sys.stderr, check=True, **options)


def _bootstrap(root):
    for attempts_left in (2, 1, 0):
        shutil.rmtree(root, ignore_errors=True)
        command = ["debootstrap", "--variant=minbase", "--include=ca-certificates", SUITE, root]
        if subprocess.run(command, stdout=sys.stderr, check=not attempts_left).returncode == 0:
            break
    # Builds trust what this machine trusts, so that they work behind a package mirror.
    shutil.copy(CA_BUNDLE, root / "etc/ssl/host-certificates.crt")


def _install(prefix, scratch):
    place = [f"--prefix={prefix}", f"--relocate-prefix=/{ENVIRONMENT}", "--always-copy"]
    _call("micromamba", "create", "--yes", "--quiet", "--channel=conda-forge", *place, *CONDA)
    _call("strip", "--strip-unneeded", *((prefix / name).resolve() for name in STRIPPED))
    python = prefix / "bin/python"
    _call(python, "-I", REPOSITORY / "fedpriv/deploy/containers/packages.py", REPOSITORY, scratch)
    lists = ["--requirement=needs.txt", "--constraint=pins.txt"]
    options = ["--quiet", f"--python={python}", "--compile-bytecode", "--link-mode=copy"]
    _call(sys.executable, "-m", "uv", "pip", "install", *options, *lists, cwd=scratch)


def _import(root, name):
    settings = [
        f"ENV PATH=/{ENVIRONMENT}/bin:/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8",
        "ENV PIP_CERT=/etc/ssl/host-certificates.crt PIP_DISABLE_PIP_VERSION_CHECK=1",
    ]
    tar = ["tar", "--create", "--mode=a+rX", "--directory", root, "."]
    with subprocess.Popen(tar, stdout=subprocess.PIPE) as archive:
        changes = (f"--change={setting}" for setting in settings)
        _call("docker", "import", *changes, "-", name, stdin=archive.stdout)
    if archive.returncode:
        _call("docker", "rmi", name)
        raise RuntimeError("tar could not pack the base image")


if __name__ == "__main__":
    print(build())

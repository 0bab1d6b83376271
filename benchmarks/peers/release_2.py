"""adflow's second release, unpacked from git. It runs on the libraries that are installed today."""

import subprocess
import sys
from pathlib import Path

from benchmarks.harness.rig import ROOT
from benchmarks.inputs import Cache

COMMIT = "00f1734"


def unpack_release_2(cache: Cache) -> Path:
    """Gives a folder for `Rig.source`."""
    folder = cache.folder / "peers" / COMMIT
    if not (folder / "unpacked").exists():
        folder.mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", COMMIT, "adflow", "tables"])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
        (folder / "unpacked").touch()
    command = [
        "env",
        f"PYTHONPATH={folder}",
        sys.executable,
        "-P",
        "-c",
        "import adflow; print(adflow.__file__)",
    ]
    if not (found := Path(subprocess.check_output(command, text=True).strip())).is_relative_to(folder):
        raise RuntimeError(f"{found} would be run in place of release 2")
    return folder

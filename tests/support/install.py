"""adflow as a stranger installs it: in an empty environment, with no lock, away from the checkout."""

import subprocess
import sys
from functools import cached_property
from pathlib import Path

from uv import find_uv_bin

ROOT = Path(__file__).parents[2]


def _uv(*arguments, python=sys.executable):
    subprocess.run([find_uv_bin(), "--quiet", *arguments, "--python", python], check=True)


class Installs:
    """Each is made when first asked for. `from_wheel` and `from_git` are the folders that hold `adflow`."""

    def __init__(self, folder):
        self._folder = folder

    @cached_property
    def wheel(self):
        # By way of the source distribution, which must hold everything too.
        _uv("build", "--out-dir", self._folder, ROOT)
        [path] = self._folder.glob("*.whl")
        return path

    @cached_property
    def from_wheel(self):
        return self._install("from-wheel", self.wheel)

    @cached_property
    def from_git(self):
        # A repository of its own, so that what is not committed yet is tested too.
        repository = self._folder / "adflow.git"
        subprocess.run(["git", "init", "--quiet", "--bare", repository], check=True)
        git = ["git", "--git-dir", repository, "--work-tree", ROOT]
        git += ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
        for step in (["add", "--all"], ["commit", "--quiet", "--no-verify", "--message", "test"]):
            subprocess.run([*git, *step], cwd=ROOT, check=True)
        return self._install("from-git", f"git+{repository.as_uri()}")

    def _install(self, name, source):
        folder = self._folder / name
        _uv("venv", folder)
        _uv("pip", "install", source, python=folder)
        return folder / "bin"

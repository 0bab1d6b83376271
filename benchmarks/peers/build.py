"""Builds a peer in the cache folder, and gives the command that runs its job."""

import os
import subprocess
import sys
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path

from adflow.local.kafka import find_java
from adflow.supervisor.process import MissingProgramError, find_program

_JVM_JOBS = Path(__file__).parent / "jvm"
_PYTHON_JOBS = Path(__file__).parent / "python"
_OPENED = (
    "java.lang",
    "java.lang.invoke",
    "java.net",
    "java.nio",
    "java.util",
    "sun.nio.ch",
    "sun.util.calendar",
)
_JAVA_OPTIONS = (
    "-Xmx2g",
    "-XX:+UseParallelGC",
    "-Dfile.encoding=UTF-8",
    # The run's own folder: a killed engine leaves its files behind.
    "-Djava.io.tmpdir=.",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    *(f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in _OPENED),
)


def jvm_job(profile: str, main: str, cache: Path) -> list[str]:
    maven = find_program("mvn")
    if not maven:
        raise MissingProgramError("this peer needs Maven and a JDK: apt install maven default-jdk-headless")
    into = cache / "peers" / profile
    sources = b"".join(file.read_bytes() for file in sorted(_JVM_JOBS.glob("*.*")))
    compile_ = [
        maven,
        "-B",
        "-q",
        "-f",
        _JVM_JOBS / "pom.xml",
        "-P",
        profile,
        f"-Dinto={into}",
        "clean",
        "compile",
    ]
    _once(into, sources, [compile_])
    return [find_java(), *_JAVA_OPTIONS, "-cp", f"{into}/classes{os.pathsep}{into}/dependency/*", main]


def python_job(script: str, requirements: Sequence[str], arguments: Sequence[str], cache: Path) -> list[str]:
    into = cache / "peers" / script
    python, uv = into / "bin" / "python", [sys.executable, "-m", "uv", "--quiet"]
    create = [*uv, "venv", "--clear", "--python", sys.executable, into]
    install = [*uv, "pip", "install", "--python", python, *requirements]
    _once(into, " ".join(requirements).encode(), [create, install])
    return [str(python), str(_PYTHON_JOBS / f"{script}.py"), *arguments]


def _once(into: Path, recipe: bytes, commands: Sequence[Sequence[str | Path]]) -> None:
    """Run the commands, unless the folder was last built from the same recipe."""
    stamp = into / f"built-{sha256(recipe).hexdigest()[:16]}"
    if not stamp.exists():
        for command in commands:
            subprocess.run(command, check=True, stdin=subprocess.DEVNULL, timeout=1200)
        stamp.touch()

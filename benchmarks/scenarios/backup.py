"""`adflow backup` beside a running worker, and `adflow restore` into another number of partitions."""

import subprocess

from benchmarks.harness.drain import drain, settle
from benchmarks.harness.rig import Figures, Rig
from benchmarks.harness.watch import Watch, usage
from benchmarks.inputs import Clicks
from benchmarks.scenarios.compare import compare_clicks
from benchmarks.scenarios.workers import Workers
from tests.support import App

_NEW_PARTITIONS = 7
_RESTORED_S = 900


def backup_and_restore(rig: Rig, clicks: Clicks) -> Figures:
    """The figures count only if a worker on the restored app gives the recount."""
    file = rig.folder / "state.backup"
    with rig.app(ban_threshold=clicks.threshold) as app:
        filling = drain(rig, Workers(app, "click", compare_clicks), clicks)
        backup = _run(app, "backup", str(file))
    with rig.app(ban_threshold=clicks.threshold, partitions=_NEW_PARTITIONS) as app:
        app.folder /= "restored"
        app.folder.mkdir()
        restore = _run(app, "restore", str(file), "--yes")
        app.worker(wait=False).wait_ready(_RESTORED_S)
        settle(rig, Workers(app, "click", compare_clicks), clicks.expected)
    return {
        "pairs": clicks.expected.pairs,
        "worker_peak_mib": filling["peak_mib"],
        "file_mib": file.stat().st_size / 2**20,
        "backup_s": backup["seconds"],
        "restore_s": restore["seconds"],
        **{name: max(backup[name], restore[name]) for name in ("peak_mib", "foreign_cores")},
    }


def _run(app: App, *arguments: str) -> Figures:
    with (app.folder / f"{arguments[0]}.log").open("ab") as log:
        env = app.env() | {"TMPDIR": str(app.folder)}
        process = subprocess.Popen(
            [app.bin / "adflow", *arguments], cwd=app.folder, env=env, stdout=log, stderr=log
        )
    try:
        with Watch([process.pid]) as watch:
            if process.wait():
                raise RuntimeError(f"adflow {arguments[0]} exited with {process.returncode}")
    finally:
        process.kill()
    return usage(watch.samples[0], watch.samples[-1])

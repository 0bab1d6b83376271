"""`adflow backup` beside a running worker, and `adflow restore` into another number of partitions."""

from collections.abc import Iterator

from benchmarks.harness.drain import drain, settle
from benchmarks.harness.rig import ADFLOW, Figures, Rig
from benchmarks.inputs import Clicks
from benchmarks.scenarios.workers import ClickWorkers

_NEW_PARTITIONS = 7
_RESTORED_S = 900


def backup_and_restore(rig: Rig, clicks: Clicks) -> Iterator[Figures]:
    """The figures count only if a worker on the restored app gives the recount."""
    file = rig.folder / "state.backup"
    with rig.app(**clicks.settings) as app:
        drain(rig, ClickWorkers(rig, app), clicks)
        backup, _ = rig.run([*ADFLOW, "backup", file], app.env())
    with rig.app(partitions=_NEW_PARTITIONS, **clicks.settings) as app:
        app.folder /= "restored"
        app.folder.mkdir()
        restore, _ = rig.run([*ADFLOW, "restore", file, "--yes"], app.env())
        app.worker(wait=False).wait_ready(_RESTORED_S)
        settle(ClickWorkers(rig, app), clicks.expected)
    yield {
        "records": clicks.expected.pairs,
        "file_mib": file.stat().st_size / 2**20,
        "backup_s": backup["seconds"],
        "restore_s": restore["seconds"],
        **{name: max(backup[name], restore[name]) for name in ("peak_mib", "foreign_cores")},
    }

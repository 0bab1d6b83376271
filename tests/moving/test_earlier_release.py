"""An app that release 1 left in the middle of a retraction and of closing a day is backed up and restored."""

import pytest

from tests.promises import test_stored_state as promise


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_backup_of_format_1_restores_with_more_partitions(make_app, tmp_path_factory):
    history = promise.History(make_app, tmp_path_factory.mktemp("history"), 1)
    promise.write_state(history, promise.unpack(promise.FORMATS[1], tmp_path_factory.mktemp("release")))
    app, partitions = history.app, 7
    app.run("backup", "state.adflow")
    # The rejects topic stays, as the comparison reads it.
    app.topics.delete([f"{app.id}-{kind}" for kind in ("settings", "shuffle", "changelog", "results")])
    promise.until(
        lambda: not app.run("restore", "state.adflow", "-y", partitions=partitions, check=False).returncode
    )
    app.values["partitions"] = partitions
    promise.carry_on(history, "kept")

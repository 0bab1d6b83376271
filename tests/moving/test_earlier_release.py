"""An app that release 1 left in the middle of a retraction and of closing a day is backed up and restored."""

import pytest

from tests.promises import test_stored_state as promise


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("partitions", [4, 7])
def test_a_backup_of_format_1_restores(partitions, make_app, tmp_path_factory):
    history = promise.History(make_app, tmp_path_factory.mktemp("history"), 1)
    promise.write_state(history, promise.unpack(promise.FORMATS[1], tmp_path_factory.mktemp("release")))
    app = history.app
    app.run("backup", "state.adflow")
    # The rejects topic stays, as the comparison reads it.
    app.topics.delete([f"{app.id}-{kind}" for kind in ("settings", "shuffle", "changelog", "results")])
    promise.until(
        lambda: not app.run("restore", "state.adflow", "-y", partitions=partitions, check=False).returncode
    )
    app.values["partitions"] = partitions
    promise.test_todays_code_carries_on_from_an_earlier_release({"kept": history}, "kept")

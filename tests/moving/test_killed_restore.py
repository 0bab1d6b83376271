"""`adflow restore` is killed at each of its steps in turn."""

import pytest

from tests.moving.story import Story, begin, run_killed, stop


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_killed_restore_is_refused_by_workers_and_can_be_run_again(make_app, tmp_path):
    story, path = Story(make_app, tmp_path), tmp_path / "state.adflow"
    story.check(begin(story, workers=1))
    story.app.run("backup", path)
    stop(story.app)
    step, refusals = 0, 0
    while run_killed(twin := story.twin(partitions=3), step := step + 1, "restore", path, "--yes"):
        if "half restored" in twin.run("check", check=False).stdout:
            refusals += 1
            assert twin.worker(wait=False).wait() == 1
            assert "half restored" in twin.workers[0].log
        twin.run("restore", path, "--yes")
        worker = twin.worker()
        story.check(worker)
        stop(twin)
    assert refusals >= 4

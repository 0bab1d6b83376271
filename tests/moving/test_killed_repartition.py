"""`adflow repartition` is killed at each of its steps in turn."""

from collections import Counter

import pytest

from tests.moving.story import Story, begin, run_killed, start, stop


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_a_repartition_killed_at_any_step_leaves_one_whole_state(make_app, tmp_path):
    story = Story(make_app, tmp_path)
    app, count, outcomes = story.app, 4, Counter()
    begin(story, workers=1)
    stop(app)
    while run_killed(app, outcomes.total() + 1, "repartition", target := 7 - count):
        # With Redis, the check would watch for another writer for several seconds.
        is_old = "ADFLOW_PARTITIONS is" not in app.run("check", check=False, redis_url=None).stdout
        outcomes[is_old] += 1
        story.click(story.click_lines(20))
        worker = start(app, count if is_old else target, 1 + outcomes.total() % 2)
        story.check(worker)
        stop(app)
        app.run("repartition", target)
        count = app.values["partitions"] = target
        assert not [topic for topic in app.topics.names() if topic.startswith(app.id) and "spare" in topic]
    assert outcomes[True] >= 3 and outcomes[False] >= 5
    assert story.enriched() == story.matched()

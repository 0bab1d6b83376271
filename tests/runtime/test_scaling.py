"""Workers come and go."""

import pytest

from tests.runtime.clicks import answer, clicks, expect, status
from tests.support import until, until_equal


@pytest.mark.slow
def test_1_3_1_workers_on_2_partitions_replay_nothing_and_agree(click_app):
    app = click_app(partitions=2)
    app.send("click", clicks(100, user="on the limit"), partitions=5)
    first = app.worker()
    workers = [first, app.worker(wait=False), app.worker(wait=False)]
    sent = 100

    def keep_sending_until(condition):
        def step():
            nonlocal sent
            app.send_lines("click", [clicks(1, user=sent + n, ad=n % 7)[0] for n in range(50)])
            sent += 50
            return condition()

        until(step)

    keep_sending_until(lambda: all(worker.is_ready() for worker in workers))
    until_equal(lambda: sorted(status(worker)["shards"] for worker in workers), [[], [0], [1]])
    for worker in workers:
        expect(worker, sent)
    tops = [until(lambda: worker.get("/api/top-ads", area="华北")["top"]) for worker in workers]  # noqa: B023
    assert tops[0] == tops[1] == tops[2]

    idle, owner, other = sorted(workers, key=lambda worker: status(worker)["shards"])
    idle.post("/api/blacklist/suspect/ban", {"reason": "a test"})
    app.send_lines("click", [clicks(1, user="suspect", ad=ad)[0] for ad in range(40)])
    expect(other, sent, invalid=40)

    owner.kill()
    code, _ = answer(idle, "/api/top-ads")
    assert code == 503 or idle.get("/api/top-ads", area="华北")["top"] == tops[0]
    assert other.stop() == 0
    keep_sending_until(lambda: status(idle)["shards"] == [0, 1])
    expect(idle, sent, invalid=40)

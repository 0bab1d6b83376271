import re
from types import SimpleNamespace

from adflow import supervisor
from adflow.local.stack import LocalStack
from tests.support import own_redis, until


def test_a_stopped_output_starts_again_after_pauses_that_grow_while_it_keeps_stopping(
    tmp_path, monkeypatch, caplog
):
    clock = SimpleNamespace(now=1000, sleep=supervisor.time.sleep)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(supervisor, "time", clock)

    with own_redis(tmp_path) as redis:
        stack = LocalStack(None, (), (redis,))

        def seconds_until_restart():
            redis.kill()
            stopped_at = clock.now
            stack.check()
            while not redis.running:
                clock.now += 1
                stack.check()
            return clock.now - stopped_at

        assert [seconds_until_restart() for _ in range(7)] == [1, 2, 4, 8, 16, 30, 30]
        clock.now += 61
        assert seconds_until_restart() == 1
        until(lambda: not supervisor.is_free(redis.port))
    assert re.search("Redis has stopped, and starts again in 30 s; its log is .*server.log", caplog.text)

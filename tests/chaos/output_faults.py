"""Faults in which an output loses some of its results, and keeps its offsets."""


def redis_evicted(rig, kind):
    """Under an allkeys policy, the offsets outlive every other key, as they are read each second."""
    with rig.blow(kind):
        results = [key for key in rig.app.redis.scan_iter() if not key.endswith("adflow:places")]
        assert rig.app.redis.delete(*results)


FAULTS = {"redis-evicted": (redis_evicted, 3)}

from pathlib import Path

import pytest

from adflow.errors import UserError
from adflow.local import kafka


@pytest.mark.parametrize(("fault", "raised"), [(KeyboardInterrupt, KeyboardInterrupt), (OSError, UserError)])
def test_a_download_that_was_cut_off_is_repeated_and_a_whole_one_is_not(tmp_path, monkeypatch, fault, raised):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    attempts = []

    def download(_coordinate, scratch):
        attempts.append(scratch)
        (scratch / "jars").mkdir()
        (scratch / "jars" / f"attempt-{len(attempts)}.jar").touch()
        if len(attempts) == 1:
            raise fault
        return scratch / "jars"

    monkeypatch.setattr(kafka, "_download", download)
    with pytest.raises(raised):
        kafka.fetch_kafka("1.0")
    for _ in range(2):
        assert Path(kafka.fetch_kafka("1.0")).parent == tmp_path / "adflow/kafka-1.0"
    assert [path.name for path in tmp_path.rglob("*.jar")] == ["attempt-2.jar"]

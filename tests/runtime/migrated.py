"""adflow at format 4, with two test migrations: `faust -A tests.runtime.migrated worker`.

Neither step could be repeated unseen. The first counts the rows of `user_ads`, and the second adds the
first one's total for each row.
"""

from adflow.engine import batch

batch.ROUND_ROWS = 16

from adflow.engine.state import migrations  # noqa: E402
from adflow.engine.state.migrations import FORMATS, Step  # noqa: E402
from adflow.jobs.clicks.migrations import STEPS  # noqa: E402
from adflow.jobs.clicks.tables import USER_ADS  # noqa: E402


def _count(shard, key, value):
    rows = shard.rows(FORMATS)
    rows.put("count", rows.get("count", 0) + 1)


def _square(shard, key, value):
    rows = shard.rows(FORMATS)
    rows.put("square", rows.get("square", 0) + rows.get("count"))


migrations.FORMAT = 4
STEPS += [Step(3, USER_ADS, _count), Step(4, USER_ADS, _square)]

from tests.chaos.rigged import app  # noqa: E402, F401

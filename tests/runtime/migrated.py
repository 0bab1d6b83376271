"""adflow at format 5, with two test migrations: `faust -A tests.runtime.migrated worker`.

Neither step could be repeated unseen. The first counts the rows of `counts`, and the second adds the
first one's total for each row.
"""

from adflow.engine import batch

batch.ROUND_ROWS = 16

from adflow.engine.state import migrations  # noqa: E402
from adflow.engine.state.migrations import FORMATS, Step  # noqa: E402
from adflow.jobs.clicks.migrations import STEPS  # noqa: E402
from adflow.jobs.clicks.tables import COUNTS  # noqa: E402


def _count(batch, page):
    rows = batch.rows(FORMATS)
    rows.put("count", rows.get("count", 0) + len(page))


def _square(batch, page):
    rows = batch.rows(FORMATS)
    rows.put("square", rows.get("square", 0) + rows.get("count") * len(page))


migrations.FORMAT = 5
STEPS += [Step(4, COUNTS, _count), Step(5, COUNTS, _square)]

from tests.chaos.rigged import app  # noqa: E402, F401

"""`python -m tests.chaos`, or `make chaos`."""

import gc
import logging
import os
import shutil
import signal
import sys
import tempfile
from itertools import chain, cycle, islice
from pathlib import Path

import click

from tests.chaos.audit import InexactError
from tests.chaos.rig import ExitedError, Rig, StuckError
from tests.chaos.run import FAULTS, FULL_RUN, broken_promises, full_plan, in_stretches, run, summary
from tests.chaos.server_faults import keep_one_replica
from tests.support.servers import QUICK_JAVA

# For each safeguard, faults that it is there for. One that strikes in a round with no input may do no harm.
_EXPOSED_BY = {
    "fencing": ["freeze-before-transaction"] * 2,
    "restore": ["lost-folder"],
    "isolation": ["kill-before-commit"] * 4,
}
_THREE_BROKERS = {"leader-lost", "dropped-marker", "dropped-shuffle-marker"}


@click.command(epilog=f"Kinds: {', '.join(FAULTS)}.")
@click.argument("kinds", nargs=-1, type=click.Choice(list(FAULTS)), metavar="[KIND]...")
@click.option("--seed", default=1, show_default=True, help="Chooses the records, the faults and the victims.")
@click.option(
    "--faults", default=0, metavar="N", help=f"Repeat kinds up to N faults. With no KIND: {FULL_RUN}."
)
@click.option("--brokers", type=click.Choice([1, 3]), help="Default: 3 if a kind needs them, else 1.")
@click.option("--rate", default=100, show_default=True, help="Clicks a second.")
@click.option("--without", type=click.Choice(list(_EXPOSED_BY)), help="Take out a safeguard, to see it fail.")
def main(kinds, seed, faults, brokers, rate, without):
    """Inject faults into a stream on real servers, and compare every number with a recount.

    With no KIND it brings faults of every kind. Those of the brokers come first, on three replicas, and the
    others then meet a single replica, unless --brokers is 3. The same seed gives the same records and faults,
    but not the same timing.
    """
    if kinds := kinds or _EXPOSED_BY.get(without):
        plan = in_stretches(list(islice(cycle(kinds), max(faults, len(kinds)))))
    else:
        plan = full_plan(seed, faults or FULL_RUN)
    folder = Path(tempfile.mkdtemp(prefix="adflow-chaos-"))
    print(f"Seed {seed}. The logs stay in {folder} if this fails.", flush=True)
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    os.environ.setdefault("JAVA_TOOL_OPTIONS", QUICK_JAVA)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # The recounts hold millions of objects, which each full collection would visit.
    gc.set_threshold(200_000)
    with Rig(folder, seed, brokers or (3 if _THREE_BROKERS & set(chain(*plan)) else 1), rate, without) as rig:
        rig.start()
        try:
            for number, stretch in enumerate(plan, 1):
                if number == 2 and not (kinds or brokers):
                    keep_one_replica(rig)
                run(rig, stretch, patience_s=10 if without else 60, is_last=number == len(plan))
        except (InexactError, ExitedError, StuckError) as error:
            sys.exit(f"FAILED after {len(rig.blows)} faults:\n{error}")
    print(f"\n{summary(rig)}")
    if broken := broken_promises(rig):
        sys.exit("\n".join(broken))
    shutil.rmtree(folder)


main()

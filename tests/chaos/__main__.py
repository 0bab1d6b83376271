"""`python -m tests.chaos`, or `make chaos`."""

import logging
import os
import shutil
import signal
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path

import click

from tests.chaos.audit import InexactError
from tests.chaos.rig import ExitedError, Rig, StuckError
from tests.chaos.run import FAULTS, broken_promises, full_plan, run, summary

# For each safeguard, faults that it is there for.
_EXPOSED_BY = {
    "fencing": ["freeze-before-transaction"],
    "restore": ["lost-folder"],
    "isolation": ["kill-before-commit"] * 2,
}
_THREE_BROKERS = {"leader-lost", "dropped-marker", "dropped-shuffle-marker"}


@click.command(epilog=f"Kinds: {', '.join(FAULTS)}.")
@click.argument("kinds", nargs=-1, type=click.Choice(list(FAULTS)), metavar="[KIND]...")
@click.option("--seed", default=1, show_default=True, help="Chooses the records, the faults and the victims.")
@click.option("--faults", default=0, metavar="N", help="Bring at least N faults, by repeating kinds.")
@click.option("--brokers", type=click.Choice([1, 3]), help="Default: 3 if a kind needs them, else 1.")
@click.option("--rate", default=300, show_default=True, help="Clicks a second.")
@click.option("--without", type=click.Choice(list(_EXPOSED_BY)), help="Take out a safeguard, to see it fail.")
def main(kinds, seed, faults, brokers, rate, without):
    """Inject faults into a stream on real servers, and compare every number with a recount.

    With no KIND it brings over 100 faults, of every kind. The same seed gives the same records and faults,
    but not the same timing.
    """
    kinds = kinds or (_EXPOSED_BY[without] if without else full_plan(seed, faults))
    kinds = list(islice(cycle(kinds), max(faults, len(kinds))))
    folder = Path(tempfile.mkdtemp(prefix="adflow-chaos-"))
    print(f"Seed {seed}. The logs stay in {folder} if this fails.", flush=True)
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    # Brokers that live for minutes would spend more on compiling than it saves them.
    os.environ.setdefault("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Rig(folder, seed, brokers or (3 if _THREE_BROKERS & set(kinds) else 1), rate, without) as rig:
        rig.start()
        try:
            run(rig, kinds, patience_s=10 if without else 60)
        except (InexactError, ExitedError, StuckError) as error:
            sys.exit(f"FAILED after {len(rig.blows)} faults:\n{error}")
    print(f"\n{summary(rig)}")
    if broken := broken_promises(rig):
        sys.exit("\n".join(broken))
    shutil.rmtree(folder)


main()

"""The click job's tables. A minute is whole minutes since the epoch, and an hour whole hours."""

from adflow.engine.batch import Batch
from adflow.engine.state.table import Retention, Spread, Table

USER_ADS = Table(
    "user_ads",
    "U",
    ("day", "user", "ad", "page"),
    "[clicks, counted as valid, [[minute, province, city, clicks]]]. Older entries move to rows with a page, "
    "whose first item is null.",
    Retention.OPEN,
    sharded_by="user",
)
WATCHED = Table(
    "watched",
    "W",
    ("day", "user", "ad"),
    "Marks the rows of `user_ads` that passed half the threshold.",
    Retention.OPEN,
    sharded_by="user",
)
OFFENCES = Table(
    "offences", "O", ("user", "day", "ad"), "The threshold that a user passed, and when.", sharded_by="user"
)
USERS = Table(
    "users",
    "B",
    ("user",),
    "The ban day of a user who has an offence or a command.",
    result=True,
    sharded_by="user",
)
COMMANDS = Table(
    "commands",
    "H",
    ("user", "id"),
    "Each command of an operator, with its reason and effect.",
    sharded_by="user",
)
UNSETTLED_COMMANDS = Table(
    "unsettled_commands",
    "A",
    ("user",),
    "The ids of the commands whose clicks are still being taken back or restored, oldest first.",
    sharded_by="user",
)
EVIDENCE = Table(
    "evidence",
    "E",
    ("day", "user", "ad"),
    "On final days, the gross and invalid clicks and the clicks per minute of those in `users`.",
    Retention.HISTORY,
    sharded_by="user",
)
RETRACTIONS = Table(
    "retractions",
    "Q",
    ("user",),
    "How far a changed verdict has been applied to the clicks.",
    sharded_by="user",
)

COUNTS = Table(
    "counts",
    "C",
    ("day", "ad", "province", "city"),
    "[gross, invalid].",
    Retention.HISTORY,
    result=True,
    sharded_by="ad",
)
PROVINCE_ADS = Table(
    "province_ads", "P", ("day", "province", "ad"), "[gross, invalid].", Retention.HISTORY, sharded_by="ad"
)
AREA_ADS = Table(
    "area_ads",
    "Z",
    ("day", "area", "ad"),
    "[gross, invalid], when there is a map of areas.",
    Retention.OPEN,
    sharded_by="ad",
)
LEADERS = Table(
    "leaders",
    "L",
    ("day", "kind", "place"),
    "The top [ad, valid clicks] among one shard's ads.",
    Retention.OPEN,
    sharded_by=Spread.LOCAL,
)
TREND = Table(
    "trend",
    "T",
    ("day", "hour", "ad"),
    "Valid clicks in each of the hour's 60 minutes.",
    Retention.HISTORY,
    result=True,
    sharded_by="ad",
)

# The kind of a place is "province" or "area".
CONTENDERS = Table(
    "contenders",
    "N",
    ("day", "kind", "place", "shard"),
    "Each shard's leaders, as last sent.",
    Retention.OPEN,
    sharded_by="day",
)
TOP_ADS = Table(
    "top_ads",
    "R",
    ("day", "kind", "place"),
    "[[ad, valid clicks]] in rank order; empty once all are taken back.",
    Retention.HISTORY,
    result=True,
    sharded_by="day",
)
DAY_TOTALS = Table(
    "day_totals",
    "D",
    ("day",),
    "Gross and invalid clicks, and whether the day is final.",
    Retention.HISTORY,
    result=True,
    sharded_by="day",
)

LEDGER = Table(
    "ledger",
    "G",
    ("stage",),
    "[gross, invalid] that have passed a stage, over all time.",
    sharded_by=Spread.SUMMED,
)
JUDGED_BY = Table(
    "judged_by",
    "J",
    ("stage",),
    "The threshold, or the areas and top size, that the open days follow.",
    sharded_by=Spread.LOCAL,
)

# The tables that each agent writes.
OF_SCREEN = (
    USER_ADS,
    WATCHED,
    OFFENCES,
    USERS,
    COMMANDS,
    UNSETTLED_COMMANDS,
    EVIDENCE,
    RETRACTIONS,
    JUDGED_BY,
    LEDGER,
)
OF_COUNT = (COUNTS, PROVINCE_ADS, AREA_ADS, LEADERS, JUDGED_BY)
OF_TREND = (TREND, LEDGER)
OF_RANK = (CONTENDERS, TOP_ADS, DAY_TOTALS, LEDGER)


def hour_key(hour: int) -> str:
    """Padded, so that hours sort as text."""
    return f"{hour:07}"


def add_to_ledger(batch: Batch, gross: int, invalid: int) -> None:
    if gross or invalid:
        old_gross, old_invalid = batch.rows(LEDGER).get(batch.stage, (0, 0))
        batch.rows(LEDGER).put(batch.stage, [old_gross + gross, old_invalid + invalid])

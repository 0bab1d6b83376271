"""The click job's tables. A minute is whole minutes since the epoch, and an hour whole hours."""

from collections.abc import Mapping
from dataclasses import replace

from adflow.engine.batch import Batch
from adflow.engine.days.dates import MINUTE_MS
from adflow.engine.state.shard import Shard
from adflow.engine.state.table import Retention, Spread, Table, join_key
from adflow.settings import Settings

QUARTER_MS = 15 * MINUTE_MS
UNKNOWN_HOUR = "unknown"

# Each table is declared under the agent that owns it. One that several agents write belongs to the last,
# which deletes a closed day's rows.

# `route` reads the topic.
DAY_MAPPINGS = Table(
    "day_mappings",
    "?",
    ("day", "mapping"),
    "How many of the day's records were read by a field mapping. It tells `verify` what it can recount.",
    Retention.HISTORY,
    sharded_by=Spread.SUMMED,
)
CLEARS = Table(
    "clears",
    "\x15",
    ("day", "input", "number"),
    "Each `days clear`: who gave it, when and why, and the step that it has reached here.",
    sharded_by=Spread.COPIED,
)
OF_ROUTE = (DAY_MAPPINGS, CLEARS)

# `screen` has the users.
CLICK_FIELDS = Table(
    "click_fields",
    ">",
    ("day", "field"),
    "Marks each further field that the day's clicks have.",
    Retention.HISTORY,
    sharded_by=Spread.SUMMED,
)
WATCHED = Table(
    "watched",
    "W",
    ("day", "user", "ad"),
    "[clicks, the number of the last] of a user and ad past half the threshold.",
    Retention.OPEN,
    sharded_by="user",
)
OFFENCES = Table(
    "offences", "O", ("user", "day", "ad"), "The threshold that a user passed, and when.", sharded_by="user"
)
RULE_OFFENCES = Table(
    "rule_offences",
    "F",
    ("user", "day", "rule"),
    "The limit that bans which a user passed, and when. A rule is known here by its number.",
    sharded_by="user",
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
    "The first day on which the user's clicks have yet to follow a changed ban.",
    sharded_by="user",
)
RULE_VERSIONS = Table(
    "rule_versions",
    "V",
    ("version",),
    "The rules' names, modes and numbers, and who applied them, when and why.",
    sharded_by=Spread.COPIED,
)
RULES_IN_FORCE = Table(
    "rules_in_force",
    "Y",
    ("version", "part"),
    "The version in force, under the key `version`, and its packed file.",
    sharded_by=Spread.COPIED,
)
JUDGED_BY = Table(
    "judged_by",
    "J",
    ("stage",),
    "The threshold, the rules, the ads, or the areas and top size, that the open days follow.",
    sharded_by=Spread.LOCAL,
)
LEDGER = Table(
    "ledger",
    "G",
    ("stage",),
    "[gross, invalid] that have passed a stage, over all time.",
    sharded_by=Spread.SUMMED,
)
HELD_CLICKS = Table(
    "held_clicks",
    "\x16",
    ("day", "clears", "number"),
    "New clicks that wait until their day has been cleared, as compressed columns.",
    sharded_by=Spread.LOCAL,
    is_binary=True,
)
OF_SCREEN = (
    CLICK_FIELDS,
    WATCHED,
    OFFENCES,
    RULE_OFFENCES,
    USERS,
    COMMANDS,
    UNSETTLED_COMMANDS,
    EVIDENCE,
    RETRACTIONS,
    RULE_VERSIONS,
    RULES_IN_FORCE,
    JUDGED_BY,
    LEDGER,
    HELD_CLICKS,
)

# `rulebook` numbers the versions of the rules and of the ads.
RULEBOOK = Table(
    "rulebook",
    "%",
    ("part",),
    "The newest version of the rules and of the ads, and the requests that wait.",
    sharded_by=Spread.FIRST_SHARD,
)
RULE_REQUESTS = Table(
    "rule_requests",
    "&",
    ("id",),
    "Each request to apply rules or ads, and the version that came of it.",
    sharded_by=Spread.FIRST_SHARD,
)
RULE_FILES = Table(
    "rule_files",
    "*",
    ("id", "part"),
    "A request's packed file. That of a version is kept for good.",
    sharded_by=Spread.FIRST_SHARD,
)
FILE_SOURCES = replace(
    RULE_FILES, name="file_sources", code="\x07", help="The same file as it was written, with its lists."
)
OF_RULEBOOK = (RULEBOOK, RULE_REQUESTS, RULE_FILES, FILE_SOURCES)

# `mark` is the last to change a click's verdict.
# A block is kept or deleted with its span, so spans come first.
CLICK_SPANS = Table(
    "click_spans",
    "z",
    ("day", "first"),
    "Of each block: [its rows, its earliest time, its latest, its columns, its minutes as bits].",
    Retention.OPEN,
    sharded_by=Spread.LOCAL,
    weigh=lambda span: span[0],
)
CLICK_BLOCKS = Table(
    "click_blocks",
    "y",
    ("day", "first"),
    "The day's clicks from the number `first` on, as compressed columns.",
    Retention.OPEN,
    sharded_by=Spread.LOCAL,
    is_binary=True,
    weigh=lambda block: len(block) // 1000 + 1,
)
CLICK_MARKS = Table(
    "click_marks",
    "n",
    ("day", "first"),
    "For 8,192 clicks: a version of the rules, and bits for the marks and the user's ban of each.",
    Retention.OPEN,
    sharded_by=Spread.LOCAL,
    is_binary=True,
    weigh=lambda page: len(page) // 1000 + 1,
)
CLICK_DAYS = Table(
    "click_days",
    "[",
    ("day",),
    "How many clicks the day has here, and how many of them each rule has judged.",
    Retention.OPEN,
    sharded_by=Spread.LOCAL,
)
RULE_CLICKS = Table(
    "rule_clicks",
    "S",
    ("day", "rule", "quarter"),
    "[clicks that the rule marks, clicks whose reason it is] in a quarter of an hour.",
    Retention.HISTORY,
    sharded_by=Spread.SUMMED,
)
RULE_TOTALS = Table(
    "rule_totals",
    "^",
    ("rule",),
    "[clicks that the rule became the reason of, clicks that it ceased to be the reason of], over all time.",
    sharded_by=Spread.SUMMED,
)
MOVED_BY_RULES = Table(
    "moved_by_rules",
    "$",
    ("version",),
    "[taken back, restored] of the stored clicks, when a version of the rules came.",
    sharded_by=Spread.SUMMED,
)
KEPT_SPANS = Table(
    "kept_spans",
    "\x03",
    ("day", "block"),
    "Of each block of a final day: its rows, its columns, and the bounds of its ads, times and users.",
    Retention.HISTORY,
    sharded_by=Spread.LOCAL,
)
KEPT_BLOCKS = Table(
    "kept_blocks",
    "\x04",
    ("day", "block"),
    "A final day's clicks with their verdicts, as compressed columns. No worker's folder holds them.",
    Retention.HISTORY,
    sharded_by=Spread.LOCAL,
    is_binary=True,
    is_archived=True,
)
PUBLIC_TOPIC = Table(
    "public_topic",
    "\x1d",
    ("part",),
    "When the public topic of clicks was last written, and the days that an upgrade has yet to take from it.",
    sharded_by=Spread.LOCAL,
)
OF_MARK = (
    CLICK_SPANS,
    CLICK_BLOCKS,
    CLICK_MARKS,
    CLICK_DAYS,
    RULE_CLICKS,
    RULE_TOTALS,
    MOVED_BY_RULES,
    KEPT_SPANS,
    KEPT_BLOCKS,
    PUBLIC_TOPIC,
)

# `judge` applies the rules that do not count by user.
REKEYED_RULES = Table(
    "rekeyed_rules",
    "/",
    ("day", "rule"),
    "A rule that does not count by user: what it counts, its clicks here, and how many it has judged.",
    Retention.OPEN,
    sharded_by=Spread.LOCAL,
)
REKEYED_SPANS = replace(CLICK_SPANS, name="rekeyed_spans", code="-", key=("day", "rule", "first"))
REKEYED_BLOCKS = replace(
    CLICK_BLOCKS,
    name="rekeyed_blocks",
    code="]",
    key=("day", "rule", "first"),
    help="The fields that such a rule counts, of the clicks that it sees, as compressed columns.",
)
RULE_MESSAGES = Table(
    "rule_messages",
    "#",
    ("kind",),
    "[sent, done] of the rekeyed clicks and the marks that travel to and from `judge`.",
    sharded_by=Spread.SUMMED,
)
OF_JUDGE = (REKEYED_RULES, REKEYED_SPANS, REKEYED_BLOCKS, RULE_MESSAGES)

# `count` has the sums by ad.
COUNTS = Table(
    "counts",
    "C",
    ("day", "ad", "province", "city"),
    "[gross, invalid].",
    Retention.HISTORY,
    result=True,
    sharded_by="ad",
)
HELD_CHANGES = Table(
    "held_changes",
    ":",
    ("day", "number"),
    "Under a backlog: changes that the counts do not have yet, as compressed columns.",
    sharded_by=Spread.LOCAL,
    is_binary=True,
)
AD_DAYS = Table(
    "ad_days",
    "+",
    ("day", "ad"),
    '[By reason, where "" is valid: [clicks, those that have a cost, their cost in millionths as text]; '
    "the ad's advertiser, campaign, name and price].",
    Retention.GOOD,
    result=True,
    sharded_by="ad",
)
AD_MONTHS = Table(
    "ad_months",
    "~",
    ("month", "ad"),
    "The sums of a month's rows of `ad_days`, one for each of its terms. They make a month's bill quick.",
    Retention.GOOD,
    sharded_by="ad",
)
AD_PUBLISHERS = Table(
    "ad_publishers",
    "=",
    ("day", "ad", "publisher"),
    'By reason, where "" is valid: the clicks, or if some have a known cost, the same sums as in `ad_days`.',
    Retention.GOOD,
    result=True,
    sharded_by="ad",
)
PUBLISHER_DAYS = Table(
    "publisher_days",
    "<",
    ("day", "publisher"),
    'Clicks by reason, where "" is valid.',
    Retention.HISTORY,
    sharded_by=Spread.SUMMED,
)
UNBILLED_DAYS = Table(
    "unbilled_days",
    "\x0f",
    ("day",),
    "Marks a day that expired under release 1 or 2, which deleted the sums behind its bill.",
    sharded_by=Spread.SUMMED,
)
AD_VERSIONS = replace(
    RULE_VERSIONS, name="ad_versions", code="\x05", help="Who applied each ads file, when and why."
)
ADS_IN_FORCE = replace(RULES_IN_FORCE, name="ads_in_force", code="\x06")
MOVED_BY_ADS = Table(
    "moved_by_ads",
    "\x08",
    ("version",),
    "The ads that a version changed, the valid clicks that it priced again, and the change in their amount.",
    sharded_by=Spread.SUMMED,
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
OF_COUNT = (
    COUNTS,
    HELD_CHANGES,
    AD_DAYS,
    AD_MONTHS,
    AD_PUBLISHERS,
    PUBLISHER_DAYS,
    UNBILLED_DAYS,
    AD_VERSIONS,
    ADS_IN_FORCE,
    MOVED_BY_ADS,
    PROVINCE_ADS,
    AREA_ADS,
    LEADERS,
)

# `trend` has the sums by time.
TREND = Table(
    "trend",
    "T",
    ("day", "hour", "ad"),
    "Valid clicks in each of the hour's 60 minutes.",
    Retention.HISTORY,
    result=True,
    sharded_by="ad",
)
INVALID_HOURS = Table(
    "invalid_hours",
    "h",
    ("day", "hour", "ad"),
    "An ad's invalid clicks in a local hour. Its valid ones are in `trend`.",
    Retention.HISTORY,
    sharded_by="ad",
)
DAY_HOURS = Table(
    "day_hours",
    "g",
    ("day", "hour"),
    "[gross, invalid] of all ads in a local hour. The hour `unknown` marks a day that lacks some.",
    Retention.HISTORY,
    sharded_by=Spread.SUMMED,
)
OF_TREND = (TREND, INVALID_HOURS, DAY_HOURS)

# `rank` has the sums by day. The kind of a place is "province" or "area".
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
    "Gross and invalid clicks, whether the day is final, and then the version of its rules.",
    Retention.HISTORY,
    result=True,
    sharded_by="day",
)
OF_RANK = (CONTENDERS, TOP_ADS, DAY_TOTALS)


def hour_key(hour: int) -> str:
    """Padded, so that hours sort as text."""
    return f"{hour:07}"


def mapping_key(settings: Settings) -> str:
    """The field mapping as `day_mappings` has it.

    It names the release too, since release 2 told copies of a click apart by all their fields.
    """
    return " ".join((settings.click_fields or "no mapping").split()) + " (since 0.3)"


def count_read_by(shard: Shard, day: str, mapping: str, records: int) -> None:
    rows, key = shard.rows(DAY_MAPPINGS), join_key(day, mapping)
    rows.put(key, rows.get(key, 0) + records)


def quarter_key(time_ms: int) -> str:
    """Whole quarters of an hour since the epoch, padded as hours are."""
    return f"{time_ms // QUARTER_MS:08}"


def add_to_sums(batch: Batch, table: Table, amounts: Mapping[str, tuple[int, int]]) -> None:
    """Add to rows that are pairs of numbers."""
    if amounts := {key: pair for key, pair in amounts.items() if any(pair)}:
        old = batch.rows(table).load(amounts)
        for key, (first, second) in amounts.items():
            old_first, old_second = old.get(key, (0, 0))
            batch.rows(table).put(key, [old_first + first, old_second + second])


def add_to_ledger(batch: Batch, gross: int, invalid: int) -> None:
    add_to_sums(batch, LEDGER, {batch.stage: (gross, invalid)})

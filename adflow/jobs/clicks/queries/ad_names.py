"""What the ads file called some ads, from the terms that are stored with each day's clicks."""

from collections.abc import Sequence
from typing import Annotated

from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import Answer, AnyOf, Days, Id, about
from adflow.engine.ranking import id_order
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, split_key
from adflow.errors import UserError
from adflow.jobs.clicks.bills.ads import NO_TERMS
from adflow.jobs.clicks.bills.pricing import TERMS
from adflow.jobs.clicks.queries.days import FirstDay, LastDay, days
from adflow.jobs.clicks.tables import AD_DAYS

MAX_ADS = 100


async def ad_names(
    cluster: Cluster,
    *,
    ad: Annotated[AnyOf[Id], about(f"The ads, up to {MAX_ADS}.")] = (),
    day: Days = (),
    from_: FirstDay = None,
    to: LastDay = None,
) -> Answer:
    """Each ad has the name of the last of the days on which it was clicked. One with no click is left out."""
    if not 1 <= len(ad) <= MAX_ADS:
        raise UserError(f"ad: name from 1 to {MAX_ADS} ads")
    covered = await days(cluster, day=day, from_=from_, to=to)
    parts = await cluster.gather(ad_names_part, [row["day"] for row in covered["days"]], ad)
    return {"ads": sorted((row for part in parts for row in part), key=lambda row: id_order(row["ad"]))}


def ad_names_part(view: View, wanted: list[str], ads: Sequence[str]) -> list[Answer]:
    found: dict[str, Answer] = {}
    for day in reversed(wanted):
        for key, row in view.rows(AD_DAYS).load([join_key(day, ad) for ad in ads if ad not in found]).items():
            ad, (_, _, name, _) = split_key(key)[1], row[TERMS] or NO_TERMS
            found[ad] = {"ad": ad, "name": name, "day": day}
    return list(found.values())

"""The demo's ads file. It has no prices, since each of the demo's clicks has its own cost."""

_CAMPAIGNS = {
    ("Acme Outdoor", "Trail"): ["Trail shoes", "Rain coats", "Day packs"],
    ("Acme Outdoor", "Camp"): ["Dome tents", "Camp stoves"],
    ("Borealis Travel", "Winter"): ["Ski weeks", "Hot springs", "Ice festival"],
    ("Borealis Travel", "Cities"): ["Night trains", "City breaks"],
    ("Cedar Kitchen", "Delivery"): ["Hot pot kits", "Lunch boxes", "Fresh noodles"],
    ("Cedar Kitchen", "Bakery"): ["Moon cakes", "Cold brew"],
    ("Delta Audio", "Launch"): ["Ear buds", "Sound bars", "Turntables"],
    ("Delta Audio", "Outlet"): ["Speakers", "Radios"],
}


def ads_file() -> str:
    """The ads are numbered from 1, as in the clicks."""
    rows = [(name, campaign, owner) for (owner, campaign), names in _CAMPAIGNS.items() for name in names]
    lines = [",".join((str(ad), *row)) for ad, row in enumerate(rows, 1)]
    return "\n".join(["ad,name,campaign,advertiser", *lines, ""])

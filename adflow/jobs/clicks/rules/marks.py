"""Puts the rules' marks on the stored clicks."""

from collections import defaultdict
from collections.abc import Iterable

from adflow.jobs.clicks.changes import Changes
from adflow.jobs.clicks.rules.versions import Versions
from adflow.jobs.clicks.rules.windows import Marks
from adflow.jobs.clicks.tables import USER_ADS
from adflow.jobs.clicks.user_ads import ENTRIES, PAGE_CLICKS, STANDING, VERSION, page_key


def apply_marks(changes: Changes, marks: Iterable[Marks]) -> None:
    """A mark of a rule that has gone since is dropped."""
    # By the key of the page that holds the click, once that page is full: (its index there, rule, cause).
    by_page: defaultdict[str, list[tuple[int, int, int]]] = defaultdict(list)
    for day, rule, cause, references in marks:
        for reference in references:
            pair, _, number = reference.rpartition("\t")
            page, index = divmod(int(number) - 1, PAGE_CLICKS)
            by_page[page_key(f"{day}\t{pair}", (page + 1) * PAGE_CLICKS)].append((index, rule, cause))
    if not by_page:
        return
    table, versions = changes.batch.rows(USER_ADS), Versions(changes.batch)
    pages = table.load(by_page)
    newest = table.load([key.rpartition("\t")[0] for key in by_page.keys() - pages])
    for key, page_marks in by_page.items():
        day, user, ad, _ = key.split("\t")
        row = pages.get(key) or newest[key.rpartition("\t")[0]]
        version, standing, entries = versions[row[VERSION]], row[STANDING], row[ENTRIES]
        for index, rule, cause in page_marks:
            time_ms, province, city, extras, before = entries[index]
            if rule in version.rules:
                after = [*(before or ()), rule]
                entries[index] = (time_ms, province, city, extras, after)
                verdicts = version.verdict(before, standing), version.verdict(after, standing)
                changes.move(day, (time_ms, province, city, user, ad, extras), *verdicts, cause)
    table.update_frozen(pages | newest)

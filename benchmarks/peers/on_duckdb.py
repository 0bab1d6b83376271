"""`on_duckdb.py FILE [--rules]`: what `adflow report clicks --json` gives, from DuckDB. It checks no line."""

import os
import sys

import duckdb

COLUMNS = {"time": "BIGINT", "province": "TEXT", "city": "TEXT", "user": "TEXT", "ad": "TEXT"}
FURTHER_COLUMNS = dict.fromkeys(("id", "ip", "agent", "publisher", "cost"), "TEXT")
RULES = ("crawlers", "repeat", "burst", "crowded_ip", "busy_publisher")

READ = """
    SELECT time // 60000 AS minute, DATE '1970-01-01' + (time // 86400000)::INT AS day, *
    FROM read_csv($file, header = false, sep = ',', columns = $columns)"""
WITHOUT_RULES = f"clicks AS MATERIALIZED (SELECT * EXCLUDE time, NULL AS reason FROM ({READ}))"
# The five rules of the workloads. The last is in shadow.
WITH_RULES = f"""
lines AS MATERIALIZED (
    SELECT * EXCLUDE (agent, cost, id), agent LIKE '%Googlebot%' AS crawlers,
        coalesce(time - lag(time) OVER (PARTITION BY day, user, ad ORDER BY time, id) <= 10000, false)
            AS repeat
    FROM ({READ})),
marks AS (
    SELECT minute, day, province, city, user, ad, crawlers, repeat,
        (user, minute) IN (SELECT user, minute FROM lines GROUP BY ALL HAVING count(*) > 20) AS burst,
        (ip, minute // 60) IN
            (SELECT ip, minute // 60 FROM lines GROUP BY ALL HAVING count(DISTINCT user) > 50) AS crowded_ip,
        (publisher, minute) IN
            (SELECT publisher, minute FROM lines GROUP BY ALL HAVING count(*) > 1000) AS busy_publisher
    FROM lines),
clicks AS MATERIALIZED (
    SELECT *,
        CASE WHEN crawlers THEN 0 WHEN repeat THEN 1 WHEN burst THEN 2 WHEN crowded_ip THEN 3 END AS reason
    FROM marks)"""
FIGURES = ", ".join(
    f"{{rule: '{rule}', marked: count_if({rule}), invalid: count(*) FILTER (reason = {number})}}"
    for number, rule in enumerate(RULES)
)


def report(clicks: str, rules: str) -> str:
    return f"""
WITH {clicks},
bans AS MATERIALIZED (
    SELECT user, min(day) AS day
    FROM (SELECT user, day FROM clicks GROUP BY user, day, ad HAVING count(*) > $threshold) GROUP BY user),
judged AS NOT MATERIALIZED (
    SELECT clicks.*, reason IS NULL AND coalesce(clicks.day < bans.day, true) AS valid
    FROM clicks LEFT JOIN bans USING (user)),
counts AS MATERIALIZED (
    SELECT day, province, city, ad, count(*) AS gross, count_if(valid) AS valid FROM judged GROUP BY ALL),
top AS (
    SELECT day, area, list({{ad: ad, clicks: clicks}} ORDER BY clicks DESC, ad::BIGINT)[:3] AS ads
    FROM (SELECT day, province AS area, ad, sum(valid) AS clicks FROM counts GROUP BY ALL)
    WHERE clicks > 0 GROUP BY ALL),
minutes AS (
    SELECT ad, (SELECT max(minute) FROM clicks) - minute AS age FROM judged WHERE valid AND age < 60),
hours AS (
    SELECT ad, [coalesce(ages[age], 0) FOR age IN range(59, -1, -1)] AS hour
    FROM (SELECT ad, histogram(age) AS ages FROM minutes GROUP BY ad))
SELECT to_json({{
    ledger: (SELECT {{read: sum(gross), valid: sum(valid), invalid: sum(gross - valid),
        rejected: 0, skipped: 0, duplicate: 0, in_flight: 0}} FROM counts),
    blacklist: (SELECT coalesce(list(bans), []) FROM bans),
    counts: (SELECT list(counts) FROM counts),
    top: (SELECT list(top) FROM top),
    rules: {rules},
    trend: {{ads: (SELECT json_group_object(ad, hour) FROM hours)}}}})
"""


if __name__ == "__main__":
    duckdb.execute("SET enable_progress_bar = false")
    given = {"file": sys.argv[1], "columns": COLUMNS, "threshold": int(os.environ["ADFLOW_BAN_THRESHOLD"])}
    query = report(WITHOUT_RULES, "[]")
    if "--rules" in sys.argv:
        given["columns"] = COLUMNS | FURTHER_COLUMNS
        query = report(WITH_RULES, f"(SELECT [{FIGURES}] FROM clicks)")
    sys.stdout.write(duckdb.execute(query, given).fetchall()[0][0])

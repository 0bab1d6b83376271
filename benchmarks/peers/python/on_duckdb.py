"""What `adflow report clicks --json FILE` gives, from DuckDB. It checks no line."""

import os
import sys

import duckdb

COLUMNS = {"time": "BIGINT", "province": "TEXT", "city": "TEXT", "user": "TEXT", "ad": "TEXT"}
REPORT = """
WITH clicks AS MATERIALIZED (
    SELECT time // 60000 AS minute, DATE '1970-01-01' + (time // 86400000)::INT AS day, * EXCLUDE time
    FROM read_csv($file, header = false, sep = ',', columns = $columns)),
bans AS MATERIALIZED (
    SELECT user, min(day) AS day
    FROM (SELECT user, day FROM clicks GROUP BY user, day, ad HAVING count(*) > $threshold) GROUP BY user),
judged AS NOT MATERIALIZED (
    SELECT clicks.*, coalesce(clicks.day < bans.day, true) AS valid FROM clicks LEFT JOIN bans USING (user)),
counts AS MATERIALIZED (
    SELECT day, province, city, ad, count(*) AS gross, count_if(valid) AS valid FROM judged GROUP BY ALL),
top AS (
    SELECT day, area, list({ad: ad, clicks: clicks} ORDER BY clicks DESC, ad::BIGINT)[:3] AS ads
    FROM (SELECT day, province AS area, ad, sum(valid) AS clicks FROM counts GROUP BY ALL)
    WHERE clicks > 0 GROUP BY ALL),
minutes AS (
    SELECT ad, (SELECT max(minute) FROM clicks) - minute AS age FROM judged WHERE valid AND age < 60),
hours AS (
    SELECT ad, [coalesce(ages[age], 0) FOR age IN range(59, -1, -1)] AS hour
    FROM (SELECT ad, histogram(age) AS ages FROM minutes GROUP BY ad))
SELECT to_json({
    ledger: (SELECT {read: sum(gross), valid: sum(valid), invalid: sum(gross - valid),
        rejected: 0, skipped: 0, in_flight: 0} FROM counts),
    blacklist: (SELECT coalesce(list(bans), []) FROM bans),
    counts: (SELECT list(counts) FROM counts),
    top: (SELECT list(top) FROM top),
    trend: {ads: (SELECT json_group_object(ad, hour) FROM hours)}})
"""

if __name__ == "__main__":
    duckdb.execute("SET enable_progress_bar = false")
    given = {"file": sys.argv[1], "columns": COLUMNS, "threshold": int(os.environ["ADFLOW_BAN_THRESHOLD"])}
    sys.stdout.write(duckdb.execute(REPORT, given).fetchall()[0][0])

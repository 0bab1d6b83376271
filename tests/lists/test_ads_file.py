"""The ads file gives the price that a person reads in it, or is refused with the cause."""

import csv

import polars as pl
import pytest

from adflow.errors import UserError
from adflow.jobs.clicks.ads import read_ads


@pytest.fixture
def read(tmp_path):
    def read(text, time_format=None):
        (tmp_path / "ads").write_text(text, "utf-8")
        return read_ads(tmp_path / "ads", time_format=time_format)

    return read


def prices(ads, *days):
    return [terms and terms[-1] for terms in (ads.terms_of("7", f"2026-{day}") for day in days)]


@pytest.mark.parametrize(
    ("text", "price"),
    [
        ("ad;cpc\n7;1.200\n8;950,50", "1200"),
        ('ad,cpc\n7,"1,200"\n8,0.5', "1200"),
        ("ad,cpc\n7,1.200", "1.2"),
        ('{"ad": 7, "cpc": 1.125}\n{"ad": 8, "cpc": "0,5"}', "1.125"),
        ("ad;cpc;currency\n7;1.250,55 €;eur\n8;;USD", "1250.55"),
        ("ad,cpc,currency\n7,$0.40,USD\n8,$1,USD", "0.4"),
        ("ad,cpc\n7,$0.40\n8,1 USD", "0.4"),
        ("ad;cpc;currency\n7;R$ 0,40;BRL\n8;R$ 1;BRL", "0.4"),
        ("ad,cpcMicros\n7,400000", "0.4"),
        ("ad,cpc,cpm,ad_unit,model\n7,0.4,2.5,1000,CPC", "0.4"),
    ],
)
def test_a_price(read, text, price):
    assert prices(read(text), "03-01") == [price]


@pytest.mark.parametrize("name", ["to", "End date", "valid_to", "Valid until", "last_day", "end"])
def test_a_row_ends_after_its_last_day(read, name):
    ads = read(
        f"ad,advertiser,cpc,from,{name}\n7,Acme,1,2026-03-01,2026-03-31\n7,Acme,2,2026-05-01,9999-12-31"
    )
    assert prices(ads, "02-28", "03-31", "04-01", "05-01") == [None, "1", None, "2"]
    assert ads.terms_of("7", "2026-04-01") == ["Acme", None, None, None]


@pytest.mark.parametrize(("end", "after"), [("2026-06-30", "1"), ("", None), ("2026-03-15", None)])
def test_an_earlier_row_holds_again_only_if_it_names_a_later_day(read, end, after):
    ads = read(f"ad,cpc,from,to\n7,1,,{end}\n7,2,2026-03-01,2026-03-31 23:59:59")
    assert prices(ads, "02-28", "03-20", "04-01", "07-01") == ["1", "2", after, None]


@pytest.mark.parametrize(
    ("dates", "time_format"),
    [
        ("01/03/2026,", "%d/%m/%Y"),
        ("03/01/2026,", "%m/%d/%Y %H:%M:%S"),
        ("01/03/26,", "%d/%m/%y %H:%M"),
        ("2026-03-01,", "%d/%m/%Y"),
        ("01/03/2026,31/12/2026", None),
        ("01/03/2026,31/12/2026", "%m/%d/%Y"),
    ],
)
def test_the_order_of_a_date(read, dates, time_format):
    assert prices(read(f"ad,cpc,from,to\n7,1,{dates}", time_format), "02-28", "03-01") == [None, "1"]


@pytest.mark.parametrize("time_format", ["%Y%m%d%H", "%Y%m%d%H%M"])
def test_a_date_of_bare_digits_lends_none_of_them_to_the_time_format(read, time_format):
    assert prices(read("ad,cpc,from\n7,1,20261110", time_format), "11-09", "11-10") == [None, "1"]


def test_a_comment_is_no_ad(read):
    ads = read("# Prices, by Ana, for May\nad,cpc\n7,1\n# Agreed, at last, by phone\n#\n#8,2\n")
    assert list(ads) == ["#8", "7"]


def test_a_table_is_kept_with_its_other_cells_whatever_their_columns_are_called(tmp_path):
    others = {"unit": "click", "number": "A-17", "table": "Q1", "mark": "x"}
    pl.DataFrame([{"ad": 7, "cpc_cents": 40} | others]).write_parquet(tmp_path / "ads.parquet")
    ads = read_ads(tmp_path / "ads.parquet")
    [kept] = csv.DictReader(ads.text.splitlines())
    assert ({name: kept[name] for name in others}, prices(ads, "03-01")) == (others, ["0.4"])


def test_a_column_that_is_not_read_is_named_once(read, caplog):
    read("ad,cpc,budget,notes\n7,1,5,a\n8,1,6,b")
    [warning] = caplog.messages
    assert "not read: 'budget', 'notes';" in warning


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("ad;cpc\n7;1.200", "line 2: cpc: '1.200' could have decimals or thousands"),
        ("ad,cpc\n7,$1\n8,¥60", "line 3: cpc: the currency"),
        ("ad,cpc\n7,$1\n8,€1", r"line 3: cpc: the currency is 'EUR' here and '\$' before"),
        ("ad,cpc\n7,£1\n8,$1", "line 3: cpc: the currency"),
        ("ad,cpc,currency\n7,¥60,\n8,1,USD", "line 3: currency: the currency"),
        ("ad,cpc,currency\n7,1,USD\n8,€1,", "line 3: cpc: the currency"),
        ("ad,cpc,Währung\n7,1,EUR\n8,1,CHF", "line 3: Währung: the currency"),
        ("ad,cpm\n7,2.5", "'cpm'.*per thousand"),
        ("ad,price,Pricing model\n7,1,CPC\n8,2.5,CPM", "line 3: 'Pricing model'.*per thousand"),
        ("ad,price,per\n7,2.5,1000", "'per'.*per thousand"),
        ("ad,price,unit\n7,2.5,per 1000 clicks", "'unit'.*per thousand"),
        ("ad,cpc,cpc\n7,1,2", "two columns"),
        ("ad,from,to\n7,2026-03-02,2026-03-01", "is before from"),
        ("ad,from,to\n7,13/01/2026,12/31/2026", "day first"),
        ("ad,to\n7,46082", "line 2: to: '46082' is no date"),
    ],
)
def test_a_file_in_doubt_is_refused(read, text, words):
    with pytest.raises(UserError, match=words):
        read(text)

"""A task is read as people write it, and a bad one names its key."""

import json

import pytest

from adflow.errors import UserError
from adflow.jobs.sessions.task import Task, parse_task

DEFAULTS = {"sampleSize": 100, "seed": "0"}


@pytest.mark.parametrize("empty", [None, "", " ", [], [""]])
def test_an_empty_value_is_no_filter(empty):
    assert parse_task(json.dumps(dict.fromkeys(Task.__annotations__, empty))) == parse_task("") == DEFAULTS


@pytest.mark.parametrize(
    ("key", "given", "meant"),
    [
        ("startDate", "2020/8/5", "2020-08-05"),
        ("endDate", 20200805, "2020-08-05"),
        ("startDate", "5.8.2020", "2020-08-05"),
        ("startDate", "5 Aug 2020", "2020-08-05"),
        ("startDate", "2020年8月5日", "2020-08-05"),
        ("startDate", "1970-01-01 00:00:00", "1970-01-01"),
        ("endDate", "9999-12-31", "9999-12-31"),
        ("startAge", ["20"], 20),
        ("startAge", 20.0, 20),
        ("cities", "北京，上海", ["北京", "上海"]),
        ("endAge", 0, 0),
        ("sampleSize", 0, 0),
        ("cities", " 北京, 上海,,北京", ["北京", "上海"]),
        ("keywords", ["a,b"], ["a,b"]),
        ("categoryIds", [7, "007"], ["7", "007"]),
        ("categoryIds", 7, ["7"]),
        ("seed", -5, "-5"),
    ],
)
def test_spellings(key, given, meant):
    assert parse_task(json.dumps({key: given})) == DEFAULTS | {key: meant}


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ('{"startage": 1}', "unknown key 'startage'; did you mean startAge?"),
        ('{"x": null}', "unknown key 'x'; the keys are startDate, "),
        ('{"startDate": "2020-02-30"}', "startDate: expected a date"),
        ('{"endDate": "03/04/2020"}', "endDate: expected a date"),
        ('{"endDate": "2020-08-15 12:00"}', "endDate: expected a date"),
        ('{"endDate": "2020-08-15T00:00+08:00"}', "endDate: expected a date"),
        ('{"endDate": 1597449600}', "endDate: expected a date"),
        ('{"endDate": 0}', "endDate: expected a date"),
        ('{"startAge": 20.5}', "startAge: expected text or a whole number"),
        ('{"startAge": "old"}', "startAge: expected a whole number"),
        ('{"startAge": true}', "startAge: expected text or a whole number"),
        ('{"sampleSize": -1}', "sampleSize: expected a whole number"),
        ('{"sampleSize": 100000000000000000000}', "sampleSize: expected a whole number"),
        ('{"sex": ["male", "female"]}', "sex: expected one value"),
        ('{"sex": "male,female"}', "sex: expected one value"),
        ('{"cities": [["a"]]}', "cities: expected text"),
        ('{"keywords": "\\ud800"}', "keywords: .* has a control character"),
        ('{"startAge": 30, "endAge": 4}', r"startAge \(30\) is past endAge \(4\)"),
        ('{"startDate": "2020-10-1", "endDate": "2020-9-1"}', "startDate .* is past endDate"),
        ("[]", "expected a JSON object"),
        ("{sex: female}", "not JSON"),
        pytest.param(json.dumps({"keywords": list(range(30_000))}), "limit of 128 KiB", id="huge"),
    ],
)
def test_a_bad_task_names_the_fault(task, message):
    with pytest.raises(UserError, match=message):
        parse_task(task)


def test_a_task_of_the_spark_jobs_needs_no_strict_json(caplog):
    task = """{startAge: 20, \\\n cities: 'a,b', keywords: ["it's, x: 'y',]",], targetPageFlow: "1,2",}"""
    assert parse_task(task) == DEFAULTS | {
        "startAge": 20,
        "cities": ["a", "b"],
        "keywords": ["it's, x: 'y',]"],
    }
    assert "targetPageFlow is ignored" in caplog.text

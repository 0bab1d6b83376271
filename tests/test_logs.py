import json
import logging
import subprocess
import sys

import pytest

from adflow.logs import Throttle

SET_UP = """
import logging
from adflow.logs import configure
from adflow.settings import Settings
configure(Settings(**{settings!r}), {level})
ours = logging.getLogger("adflow.test")
"""


def logged(code, level=logging.WARNING, **settings):
    """In a process of its own, since the set-up is global."""
    program = SET_UP.format(settings=settings, level=level) + code
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout == ""
    return done.stderr


OUTAGE = """
for attempt in range(500):
    logging.getLogger("aiokafka.client").error("Unable connect to node %s", attempt)
    logging.getLogger("faust.app").warning("Retrying %s", attempt)
    logging.getLogger("faust.app").info("Starting")
    ours.warning("Kafka is down")
logging.getLogger("asyncio").error("Unclosed AIOKafkaConnection")
ours.info("Kafka is back")
"""


def test_an_outage_is_a_few_lines_unless_more_is_asked_for():
    lines = [line.split(": ", 1)[1] for line in logged(OUTAGE).splitlines()]
    assert lines == ["Retrying 0", "Kafka is down", "Kafka is back"]
    assert len(logged(OUTAGE, logging.INFO).splitlines()) == 2002


def test_a_repeat_passes_after_a_minute_with_its_count():
    clock_s = [5.0]
    throttle = Throttle(lambda: clock_s[0])
    record = logging.LogRecord("adflow.outputs", logging.WARNING, "", 0, "Redis is down", (), None)
    assert [throttle.filter(record) for _ in range(4)] == [True, False, False, False]
    clock_s[0] += 60
    assert throttle.filter(record)
    assert record.repeats == 3


def test_json_lines_hold_no_secret_even_in_a_traceback():
    code = """
try:
    raise OSError("refused p@ss-word-1 for redis://:pw@cache:6379")
except OSError:
    ours.exception("华北 %s", "token-1234567890")
"""
    settings = {
        "api_token": "token-1234567890",
        "mysql_url": "mysql://u:p%40ss-word-1@db/x",
        "log_format": "json",
    }
    entry = json.loads(logged(code, **settings))
    assert (entry["level"], entry["logger"], entry["message"]) == ("error", "adflow.test", "华北 ***")
    assert entry["exception"].endswith("OSError: refused *** for redis://:***@cache:6379")


def test_users_text_stays_on_its_line():
    assert logged(r"ours.info('%s', 'a\nERROR b\x1b[2J')").endswith(r": a\nERROR b\x1b[2J" + "\n")


@pytest.mark.parametrize(
    "code",
    [
        "ours.warning('a value such as %s counts as empty', quote(user))",
        "ours.warning('a value such as %s counts as empty', quote(user + chr(39) + ' ' + chr(34) + user))",
        "ours.warning('a value such as %s counts as empty', quote(user * 9))",
        "ours.warning('cannot decode %r', ValueError(user.encode()))",
        "ours.warning(\"MySQL refused: Duplicate entry 'o'%s' for key 'PRIMARY'\", user)",
        "ours.warning('Command # 2 (SADD ads:blacklist %s) of pipeline caused error: OOM', user)",
        "ours.error('Failed to answer POST /api/blacklist/%s/ban', user)",
        "logging.getLogger('aiohttp.access').info('GET /api/clicks?user=%s', user); ours.info('ready')",
        "try: {}[user]\nexcept KeyError: ours.exception('failed')",
        "try: int(user)\nexcept ValueError as error: ours.critical('%s', error, exc_info=error)",
    ],
)
def test_no_value_of_a_record_is_logged(code):
    given = "from adflow.formats.rejects import quote\nuser = 'alice@example.com'\n"
    log = logged(given + code, logging.INFO)
    assert "adflow.test" in log and "alice" not in log


def test_the_words_of_a_setting_and_apostrophes_stay():
    text = "the workers' clock isn't Kafka's, and no record has 'device.id'"
    assert text in logged(f"ours.warning({text!r})", click_fields="user=device.id")

"""A worker's log: quiet when all is well, never a flood when it is not, and with no secrets."""

import logging
import re
import time
from collections.abc import Callable
from datetime import UTC, datetime
from threading import Lock
from urllib.parse import unquote, urlsplit

import orjson

from adflow.settings import Settings

_REPEAT_S = 60
_REMEMBERED_MESSAGES = 1000
# Hiding a shorter secret would garble ordinary words, which would give the secret away.
_SHORTEST_SECRET = 8

_URL_PASSWORD = re.compile(r"(://[^\s/:@]*:)[^\s/]+@")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]")


def configure(settings: Settings, level: int = logging.WARNING, file: str | None = None) -> None:
    """Replace the process's log set-up. `level` is for the libraries: adflow's own news is always shown."""
    handler = logging.FileHandler(file, encoding="utf-8") if file else logging.StreamHandler()
    handler.setFormatter(_Formatter(settings))
    verbose = level < logging.WARNING
    if not verbose:
        handler.addFilter(_is_news)
        handler.addFilter(Throttle())
    logging.basicConfig(level=level, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("adflow").setLevel(min(level, logging.INFO))
    # aiokafka logs each retry as an error, many a second. adflow reports an outage and its end, once each.
    logging.getLogger("aiokafka").setLevel(level if verbose else logging.CRITICAL)


def _is_news(record: logging.LogRecord) -> bool:
    """aiokafka reports, and itself closes, a connection that a rebalance cut short while it was opening."""
    return not (record.name == "asyncio" and str(record.msg).startswith("Unclosed AIOKafkaConnection"))


class Throttle(logging.Filter):
    """Passes a message once a minute, and then says how often it was held back."""

    def __init__(self, clock_s: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._clock_s = clock_s
        self._lock = Lock()
        self._seen: dict[tuple[str, str], tuple[float, int]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        ours = record.name.partition(".")[0] == "adflow"
        if ours and record.levelno < logging.WARNING:
            return True
        # A library's repeats differ in their numbers, so its messages are told apart by their pattern.
        key = (record.name, record.getMessage() if ours else str(record.msg))
        with self._lock:
            quiet_until_s, held = self._seen.pop(key, (0.0, 0))
            passes = self._clock_s() >= quiet_until_s
            self._seen[key] = (self._clock_s() + _REPEAT_S, 0) if passes else (quiet_until_s, held + 1)
            if len(self._seen) > _REMEMBERED_MESSAGES:
                del self._seen[next(iter(self._seen))]
        record.repeats = held
        return passes


class _Formatter(logging.Formatter):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._as_json = settings.log_format == "json"
        self._secrets = _secrets(settings)

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).astimezone()
        message = self._hide_secrets(record.getMessage())
        trace = self._hide_secrets(self.formatException(record.exc_info)) if record.exc_info else ""
        repeats = getattr(record, "repeats", 0)
        if self._as_json:
            entry = {
                "time": moment.isoformat(timespec="milliseconds"),
                "level": record.levelname.lower(),
                "logger": record.name,
                "message": message,
                "repeats": repeats,
                "exception": trace,
            }
            return orjson.dumps({name: value for name, value in entry.items() if value}).decode()
        # Users' text must not start a line of its own, or steer the terminal.
        message = _CONTROL.sub(lambda match: repr(match[0])[1:-1], message)
        line = f"{moment:%Y-%m-%d %H:%M:%S} {record.levelname} {record.name}: {message}"
        return line + (f" (repeated {repeats} times)" if repeats else "") + (trace and f"\n{trace}")

    def _hide_secrets(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return _URL_PASSWORD.sub(r"\1***@", text).encode(errors="backslashreplace").decode()


def _secrets(settings: Settings) -> list[str]:
    given = (
        settings.api_token,
        settings.kafka_password,
        settings.kafka_oauth_client_secret,
        settings.schema_registry_password,
    )
    secrets = [secret.get_secret_value() for secret in given if secret]
    for url in (settings.redis_url, settings.mysql_url, settings.schema_registry):
        if url and (password := urlsplit(url.get_secret_value()).password):
            secrets += [password, unquote(password)]
    return sorted((secret for secret in secrets if len(secret) >= _SHORTEST_SECRET), key=len, reverse=True)

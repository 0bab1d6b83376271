"""A worker's log: quiet when all is well, never a flood when it is not, and with no secret or record."""

import logging
import re
import time
from collections.abc import Callable
from datetime import UTC, datetime
from threading import Lock
from traceback import format_exception
from typing import Any
from urllib.parse import unquote, urlsplit

import orjson

from adflow.settings import Settings

_REPEAT_S = 60
_REMEMBERED_MESSAGES = 1000
# Hiding a shorter secret would garble ordinary words, which would give the secret away.
_SHORTEST_SECRET = 8

_URL_PASSWORD = re.compile(r"(://[^\s/:@]*:)[^\s/]+@")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]")
# Text as `quote`, Python's own errors and MySQL's give it. An apostrophe within a word starts none.
_QUOTED = re.compile(r"""(?<!\w)b?(['"])((?:\\.|(?!\1(?!\w)).)*)\1""")
# The words of a Redis error that repeat the command, and the part of a path that names a user.
_REDIS_COMMAND = re.compile(r"(?<=Command # ).*(?= of pipeline)")
_USER_IN_PATH = re.compile(r"(/api/(?:blacklist|users)/)[^/\s]+")
# A user's own agents may log what they like.
_REDACTED_LOGGERS = ("adflow", "aiohttp", "asyncio", "faust", "mode", "py.warnings")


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
    # A request's address may name a user.
    logging.getLogger("aiohttp.access").setLevel(logging.WARNING)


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


class Redactor:
    """Takes records' values out of messages. A message quotes them, as it does the words of a setting."""

    def __init__(self, settings: Settings) -> None:
        self._settings = [str(value) for _, value in settings if value]

    def without_values(self, message: Any) -> Any:
        """The text, or the lists and objects of texts, with `'…'` for whatever is quoted from elsewhere."""
        if isinstance(message, dict):
            return {key: self.without_values(value) for key, value in list(message.items())}
        if isinstance(message, list):
            return [self.without_values(item) for item in message]
        if not isinstance(message, str):
            return message
        text = _USER_IN_PATH.sub(r"\1…", _REDIS_COMMAND.sub("…", message))
        return _QUOTED.sub(self._unless_of_a_setting, text)

    def _unless_of_a_setting(self, quoted: re.Match[str]) -> str:
        return quoted[0] if any(quoted[2] in value for value in self._settings) else "'…'"


class _Formatter(logging.Formatter):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._as_json = settings.log_format == "json"
        self._secrets = _secrets(settings)
        self._redact = Redactor(settings).without_values

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).astimezone()
        message, trace = record.getMessage(), ""
        names_a_setting = record.levelno == logging.CRITICAL and not record.exc_info
        if record.name.startswith(_REDACTED_LOGGERS) and not names_a_setting:
            message = self._redact(message)
        if record.exc_info:
            parts = format_exception(*record.exc_info)
            trace = "".join(part if part.startswith("  File ") else self._redact(part) for part in parts)
        message, trace = self._hide_secrets(message), self._hide_secrets(trace.rstrip())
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

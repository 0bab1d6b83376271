"""How a command asks a worker."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import wraps
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

import click
import orjson

from adflow.cli.render import printable
from adflow.engine.queries.paging import INCOMPLETE, LEFT_OUT_HEADER, require_same_days
from adflow.engine.queries.parameters import MAX_LIMIT, Answer
from adflow.errors import UnavailableError, UserError
from adflow.settings import Settings, load_settings

_CONNECT_TIMEOUT_S = 5
# A what-if over every open row may take minutes.
_ANSWER_TIMEOUT_S = 600
_TAIL_BYTES = 2000


class Client:
    """It follows no redirect and uses no proxy, so the token goes only to the address that was named."""

    def __init__(self, settings: Settings, headers: dict[str, str] | None = None) -> None:
        self.settings = settings
        self.answer_timeout_s: float | None = _ANSWER_TIMEOUT_S
        try:
            self._url = urlsplit(settings.url if "://" in settings.url else f"http://{settings.url}")
            self._port = self._url.port
            if self._url.scheme not in ("http", "https") or not self._url.hostname or self._url.username:
                raise ValueError
        except ValueError:
            raise UserError(
                "--url or ADFLOW_URL: expected an address such as http://localhost:6066"
            ) from None
        self.url = self._url.geturl().rstrip("/")
        self._headers = {"Content-Type": "application/json", **(headers or {})}
        if settings.api_token:
            self._headers["Authorization"] = f"Bearer {settings.api_token.get_secret_value()}"

    def get(self, path: str, /, **parameters: Any) -> Answer:
        """A parameter of None is left out, a list is repeated, and `from_` is sent as `from`."""
        return self._receive(self._send("GET", _with_query(path, parameters), None))

    def post(self, path: str, body: Any) -> Answer:
        return self._receive(self._send("POST", path, orjson.dumps(body)))

    def pages(self, path: str, /, **parameters: Any) -> Iterator[Answer]:
        """Each page of a listing. `limit` is the size of a page. The next is made while one is used."""
        parameters, asked = {"limit": MAX_LIMIT} | parameters, list[HTTPConnection]()

        def ask(cursor: str | None) -> HTTPConnection:
            return self._send("GET", _with_query(path, parameters | {"cursor": cursor}), None)

        def fetch(cursor: str | None) -> Answer:
            page = self._receive(asked.pop() if asked else ask(cursor))
            if page.get("next"):
                # A failure will be named when that page is needed.
                with suppress(UnavailableError):
                    asked.append(ask(page["next"]))
            return page

        try:
            yield from follow_pages(fetch)
        finally:
            for link in asked:
                link.close()

    def download(self, file: Path, path: str, /, **parameters: Any) -> str | None:
        """Write a download to a file, which changes only once all has come. Gives the days that it lacks."""
        partial = file.with_name(f".{file.name}.{os.getpid()}.partial")
        if file.exists() and not file.is_file():
            raise UserError(f"cannot write {file}: it is not a plain file")
        try:
            with (
                partial.open("wb") as out,
                closing(self._send("GET", _with_query(path, parameters), None)) as link,
            ):
                with self._naming_failures():
                    response = link.getresponse()
                    if not response.getheader("Content-Disposition"):
                        self._read(max(response.status, 300), response.read())
                for data in _read_whole(response):
                    out.write(data)
            partial.replace(file)
        except OSError as error:
            raise UserError(f"cannot write {file}: {error.strerror}") from None
        finally:
            with suppress(OSError):
                partial.unlink()
        return response.getheader(LEFT_OUT_HEADER)

    def _send(self, method: str, path: str, body: bytes | None) -> HTTPConnection:
        kind = HTTPSConnection if self._url.scheme == "https" else HTTPConnection
        with self._naming_failures(), ExitStack() as on_failure:
            link = kind(self._url.hostname or "", self._port, timeout=_CONNECT_TIMEOUT_S)
            on_failure.enter_context(closing(link)).connect()
            link.sock.settimeout(self.answer_timeout_s)
            link.request(method, self._url.path.rstrip("/") + path, body, self._headers)
            on_failure.pop_all()
        return link

    def _receive(self, link: HTTPConnection) -> Answer:
        with closing(link), self._naming_failures():
            response = link.getresponse()
            return self._read(response.status, response.read())

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except (OSError, HTTPException, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
            raise UnavailableError(
                f"cannot reach a worker at {self.url} ({printable(cause[:100])}); "
                "start one (`adflow up`), or name one with --url or ADFLOW_URL"
            ) from None

    def _read(self, status: int, content: bytes) -> Answer:
        try:
            answer = orjson.loads(content)
        except orjson.JSONDecodeError:
            answer = None
        if not isinstance(answer, dict) or ("timezone" if status < 300 else "error") not in answer:
            raise UserError(f"{self.url} does not answer as an adflow worker (HTTP {status}); check --url")
        if status == 401:
            raise UserError(
                f"the worker at {self.url} needs a token that is in force; "
                "set ADFLOW_API_TOKEN to your named token, or to the same value as the worker's"
            )
        if status >= 300:
            raise (UnavailableError if status in (429, 503) else UserError)(printable(str(answer["error"])))
        return answer


def _with_query(path: str, parameters: dict[str, Any]) -> str:
    given = {name.rstrip("_"): value for name, value in parameters.items() if value is not None}
    return f"{path}?{urlencode(given, doseq=True)}".rstrip("?")


def _read_whole(response: HTTPResponse) -> Iterator[bytes]:
    """Raises UserError if the body was broken off, with the cause that the worker put at its end."""
    tail = b""
    try:
        while data := response.read1(1 << 20):
            tail = (tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
            yield data
    except (OSError, HTTPException):
        _, found, cause = tail.decode(errors="replace").rpartition(INCOMPLETE)
        cause = printable(cause.rstrip('"\r\n')) if found else "the worker hung up"
        raise UserError(f"the download broke off, so no file was written: {cause}") from None


def page_size(wanted_rows: int | None) -> int:
    return min(wanted_rows or MAX_LIMIT, MAX_LIMIT)


def follow_pages(fetch: Callable[[str | None], Answer]) -> Iterator[Answer]:
    page = first = fetch(None)
    yield page
    while page.get("next"):
        try:
            page = fetch(page["next"])
            require_same_days(first, page)
        except UserError as error:
            raise UserError(f"the listing is incomplete, so run it again: {error}") from None
        yield page


def segment(text: str) -> str:
    """Any id as one part of a path. A server folds `.` and `..` away, but trims a blank before them."""
    return quote(f" {text}" if text in ("", ".", "..") else text, safe="")


def connect(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command `--url`, and a Client as its first argument."""

    @click.option("--url", metavar="URL", help="Any worker.  [default: ADFLOW_URL, or http://localhost:6066]")
    @wraps(command)
    def connected(url: str | None, **options: Any) -> None:
        for name, value in options.items():
            try:
                for part in value if isinstance(value, tuple) else [value]:
                    str(part).encode()
            except UnicodeEncodeError:
                raise UserError(
                    f"{name.rstrip('_')}: not UTF-8 text; check the terminal's encoding"
                ) from None
        command(Client(load_settings(url=url)), **options)

    return connected

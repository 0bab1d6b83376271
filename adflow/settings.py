"""Every setting, declared once. Each is read from `ADFLOW_<NAME>` in the environment or in `.env`."""

import os
import re
from datetime import UTC
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import SplitResult, urlsplit
from zoneinfo import ZoneInfo

from dotenv.parser import parse_stream
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PrivateAttr,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from adflow.errors import UserError
from adflow.formats.times import parse_time
from adflow.registry import JOBS

MAX_PARTITIONS = 1024
# The variables of the tests, and those that Kubernetes sets for a Service whose name starts with adflow.
_NOT_SETTINGS = re.compile(r"TEST_.*|(.*_)?(PORT(_\d+_.*)?|SERVICE_(HOST|PORT.*))")


def _split(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return tuple(part.strip() for part in re.split("[,，]", value) if part.strip())


def _upper(value: Any) -> Any:
    return value.upper() if isinstance(value, str) else value


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _check_topic(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,200}", name) or name in (".", ".."):
        raise ValueError("Kafka takes a name of up to 200 ASCII letters, digits, '.', '_' and '-'")
    return name


def _split_url(url: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        parts.port  # noqa: B018 - raises on a bad port, in words that could quote the password
    except ValueError:
        raise ValueError("not a valid URL; percent-encode special characters in the password") from None
    return parts


_CommaList = BeforeValidator(_split)
_Lower = BeforeValidator(_lower)
_Upper = BeforeValidator(_upper)
_Topic = Annotated[str, AfterValidator(_check_topic)]
_Format = Annotated[Literal["combined"] | None, _Lower]
_Mechanism = Annotated[Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"], _Upper]


def _fields(record: str) -> Any:
    return Field(None, description=f"The layout of {record}, by position or by name.")


def _where(records: str) -> Any:
    return Field(None, description=f"Conditions that {records} must meet. Other records are skipped.")


def _unwrap(record: str) -> Any:
    return Field(None, description=f"The path of {record} inside its envelope.")


def _format(records: str) -> Any:
    return Field(None, description=f"combined, if {records} are lines of a web server's log.")


def _file_of(secret: str) -> Any:
    return Field(None, description=f"A file that holds ADFLOW_{secret.upper()}, if that is not set.")


def _read_secret(name: str, path: str | Path) -> str:
    problem = "is empty"
    try:
        if secret := Path(path).read_text(encoding="utf-8-sig").rstrip("\r\n"):
            return secret
    except OSError as error:
        problem = f"cannot be read ({error.strerror})"
    except UnicodeDecodeError:
        problem = "is not UTF-8 text"
    # The path is not quoted, since the secret itself may have been put there by mistake.
    raise UserError(f"ADFLOW_{name.upper()}_FILE: the file {problem}")


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="ADFLOW_",
        env_file=".env",
        env_file_encoding="utf-8-sig",
        allow_inf_nan=False,
        extra="ignore",
        frozen=True,
    )

    # Kafka
    kafka: str = Field("localhost:9092", description="Kafka brokers, as a comma list of host:port.")
    kafka_security: Annotated[Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"], _Upper] = Field(
        "PLAINTEXT", description="PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL."
    )
    kafka_sasl_mechanism: _Mechanism = Field(
        "PLAIN", description="PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER."
    )
    kafka_username: str | None = Field(None, description="SASL user name.")
    kafka_password: SecretStr | None = Field(None, description="SASL password.")
    kafka_password_file: Path | None = _file_of("kafka_password")
    kafka_ca_file: Path | None = Field(None, description="PEM file of the CA that signed the brokers.")
    kafka_cert_file: Path | None = Field(None, description="PEM client certificate, for mutual TLS.")
    kafka_key_file: Path | None = Field(None, description="PEM key of the client certificate.")
    kafka_oauth_token_url: str | None = Field(None, description="Where OAUTHBEARER gets its tokens.")
    kafka_oauth_client_id: str | None = Field(None, description="The OAuth client's id.")
    kafka_oauth_client_secret: SecretStr | None = Field(None, description="The OAuth client's secret.")
    kafka_oauth_client_secret_file: Path | None = _file_of("kafka_oauth_client_secret")
    kafka_oauth_scope: str | None = Field(None, description="The scope to ask for.")
    kafka_oauth_audience: str | None = Field(None, description="The audience to ask for, as Auth0 needs.")
    kafka_oauth_extensions: str | None = Field(
        None, description="SASL extensions, as a comma list of name=value."
    )
    kafka_oauth_ca_file: Path | None = Field(
        None, description="PEM file of the CA that signed the token server."
    )
    app_id: _Topic = Field("adflow", description="The consumer group, and the prefix of internal topics.")
    partitions: int = Field(
        4,
        ge=1,
        le=MAX_PARTITIONS,
        description="Partitions of internal topics: the most workers that get work. Pinned.",
    )
    replication: int | None = Field(
        None, ge=1, description="Replicas of topics that adflow creates. Default: 3, or all brokers if fewer."
    )
    start_from: str = Field("earliest", description="Where a new app starts: earliest, latest or a time.")

    # Schema registry
    schema_registry: SecretStr | None = Field(
        None, description="Switches Avro and Protobuf on: http[s]://[user:password@]host:port."
    )
    schema_registry_file: Path | None = _file_of("schema_registry")
    schema_registry_username: str | None = Field(None, description="The user name, if not in the URL.")
    schema_registry_password: SecretStr | None = Field(None, description="The password, if not in the URL.")
    schema_registry_password_file: Path | None = _file_of("schema_registry_password")
    schema_registry_oauth: bool = Field(
        False, description="Log in with tokens from ADFLOW_KAFKA_OAUTH_TOKEN_URL, and no password."
    )
    schema_registry_headers: Annotated[tuple[str, ...], NoDecode, _CommaList] = Field(
        (), description="HTTP headers, as a comma list of name=value, such as target-sr-cluster=lsrc-1."
    )
    schema_registry_ca_file: Path | None = Field(
        None, description="PEM file of the CA that signed the registry."
    )
    schema_registry_cert_file: Path | None = Field(
        None, description="PEM client certificate, for mutual TLS."
    )
    schema_registry_key_file: Path | None = Field(None, description="PEM key of the client certificate.")

    # All jobs
    jobs: Annotated[tuple[str, ...], NoDecode, _CommaList, _Lower] = Field(
        JOBS, description="The jobs that read their topics. Use the same list on every worker."
    )
    timezone: str = Field("UTC", description="The IANA zone whose midnight ends a day. Pinned.")
    input_timezone: str | None = Field(
        None, description="The zone of input times that name none. Default: ADFLOW_TIMEZONE."
    )
    time_format: str | None = Field(None, description="A strptime pattern for input times.")
    separator: str | None = Field(None, description="The separator of input columns. Default: detected.")
    nulls: Annotated[tuple[str, ...] | None, NoDecode, _CommaList] = Field(
        None, description="A comma list of the spellings of a missing value, replacing the usual ones."
    )
    top_n: int = Field(3, ge=1, le=100, description="Entries in each ranking.")
    keep_days: float = Field(
        3, gt=0, description="Days that a day stays open after the later of its end and its first record."
    )
    history_days: float = Field(90, gt=0, description="Days that results stay, counted the same way.")

    # Clicks
    click_topic: _Topic = Field("ad-clicks", description="The topic of clicks.")
    click_fields: str | None = _fields("a click")
    click_where: str | None = _where("clicks")
    click_unwrap: str | None = _unwrap("a click")
    click_format: _Format = _format("clicks")
    ban_threshold: int = Field(
        100, ge=0, description="The most clicks allowed to one user on one ad in one day."
    )
    areas: Path | None = Field(None, description="A two-column file of province and area.")
    ads: Path | None = Field(
        None,
        description="A file of each ad's name, campaign, advertiser and price, applied whenever it changes.",
    )
    keep_clicks: bool = Field(
        False, description="A closing day writes each click, with its verdict, to the topic <app id>-clicks."
    )
    geoip: Path | None = Field(
        None, description="A MaxMind DB file of cities, for clicks that have an ip and no place."
    )
    geoip_language: str = Field("en", description="The language of those places' names, such as zh-CN.")

    # Impressions and conversions
    impression_topic: _Topic | None = Field(
        None, description="Switches impressions on: their topic, which may be that of the clicks."
    )
    impression_fields: str | None = _fields("an impression")
    impression_where: str | None = _where("impressions")
    impression_unwrap: str | None = _unwrap("an impression")
    impression_format: _Format = _format("impressions")
    conversion_topic: _Topic | None = Field(
        None, description="Switches conversions on: their topic, which may be that of the clicks."
    )
    conversion_fields: str | None = _fields("a conversion")
    conversion_where: str | None = _where("conversions")
    conversion_unwrap: str | None = _unwrap("a conversion")
    conversion_format: _Format = _format("conversions")
    conversion_days: float = Field(
        7, gt=0, le=3650, description="The most days from a click to a conversion that counts for it."
    )

    # Searches
    search_topic: _Topic = Field("searches", description="The topic of searches.")
    search_fields: str | None = _fields("a search")
    search_where: str | None = _where("searches")
    search_unwrap: str | None = _unwrap("a search")
    search_format: _Format = _format("searches")
    search_cities: Annotated[tuple[str, ...], NoDecode, _CommaList] = Field(
        (), description="Count only searches from these cities. Default: all. Pinned."
    )

    # Enrichment
    measurement_topic: _Topic = Field("measurements", description="The topic of events to enrich.")
    measurement_fields: str | None = _fields("an event")
    measurement_where: str | None = _where("events")
    measurement_unwrap: str | None = _unwrap("an event")
    measurement_format: _Format = _format("events")
    enriched_topic: _Topic = Field("measurements-enriched", description="The topic of enriched events.")
    resource_dir: Path | None = Field(None, description="The folder of daily resource files.")
    resource_fields: str | None = _fields("a resource row")
    resource_where: str | None = _where("resource rows")
    resource_unwrap: str | None = _unwrap("a resource row")
    resource_format: _Format = _format("resource rows")
    resource_encoding: str = Field("utf-8", description="The text encoding of resource files.")
    join_wait: float = Field(900, ge=0, description="Seconds that an event with no match waits for a file.")

    # Sessions
    action_topic: _Topic = Field("user-actions", description="The topic of session actions.")
    action_fields: str | None = _fields("an action")
    action_where: str | None = _where("actions")
    action_unwrap: str | None = _unwrap("an action")
    action_format: _Format = _format("actions")
    user_topic: _Topic = Field("user-info", description="The topic of user profiles.")
    user_fields: str | None = _fields("a profile")
    user_where: str | None = _where("profiles")
    user_unwrap: str | None = _unwrap("a profile")
    user_format: _Format = _format("profiles")

    # Outputs
    redis_url: SecretStr | None = Field(
        None, description="Switches Redis on: redis://[:password@]host:port/db, or rediss:// for TLS."
    )
    redis_url_file: Path | None = _file_of("redis_url")
    redis_prefix: str = Field("", description="Put before every Redis key.")
    mysql_url: SecretStr | None = Field(
        None, description="Switches MySQL on: mysql://user:password@host:port/database."
    )
    mysql_url_file: Path | None = _file_of("mysql_url")
    mysql_user_counts: bool = Field(False, description="Also fill tmp_advclick_count: nearly a row a click.")

    # The worker and the commands
    url: str = Field("http://localhost:6066", description="Where commands find a worker.")
    api_token: SecretStr | None = Field(
        None,
        description="The workers' token, of 16 characters or more, needed off loopback. A command may send a "
        "named one.",
    )
    api_token_file: Path | None = _file_of("api_token")
    cache_mb: int = Field(256, ge=16, description="MiB for RocksDB, per worker. Half is cache and buffers.")
    standbys: int = Field(
        0, ge=0, description="Warm copies of each partition on other workers. The highest value holds."
    )
    restart_wait: float = Field(
        30, ge=0, le=3600, description="Seconds that partitions with no warm copy wait for their worker."
    )
    log_format: Annotated[Literal["text", "json"], _Lower] = Field(
        "text", description="text, or json for one object a line."
    )

    # No variable sets this. The app's manifest does, as `runtime/manifest.py` describes.
    _spare_topics: bool = PrivateAttr(False)

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, values: dict[str, Any]) -> dict[str, Any]:
        """This runs after the sources are merged, so an empty variable undoes a line of `.env`."""
        given = {name: value for name, value in values.items() if value != ""}
        for name, field in cls.model_fields.items():
            if field.annotation == SecretStr | None and (path := given.get(f"{name}_file")):
                # The path is dropped, so that settings that are changed and passed on do not read it again.
                given |= {name: given.get(name) or _read_secret(name, path), f"{name}_file": None}
        return given

    @field_validator("jobs")
    @classmethod
    def _check_jobs(cls, jobs: tuple[str, ...]) -> tuple[str, ...]:
        if unknown := [job for job in jobs if job not in JOBS]:
            raise ValueError(f"{unknown[0]!r} is not one of {', '.join(JOBS)}")
        return jobs

    @field_validator("api_token")
    @classmethod
    def _check_token(cls, token: SecretStr | None) -> SecretStr | None:
        if token is None:
            return None
        # A token that comes from a file often ends in a newline.
        text = token.get_secret_value().strip()
        if not re.fullmatch("[ -~]+", text):
            raise ValueError("use only printable ASCII characters")
        if len(text) < 16:
            raise ValueError("use at least 16 characters, such as the output of `openssl rand -hex 16`")
        return SecretStr(text)

    @field_validator("kafka")
    @classmethod
    def _check_brokers(cls, brokers: str) -> str:
        addresses = [address.removeprefix("kafka://") for address in _split(brokers)]
        if not addresses or not all(re.fullmatch(r"(\[[\w:.]+\]|[\w.-]+)(:\d{1,5})?", a) for a in addresses):
            raise ValueError("expected a comma list of host:port, such as localhost:9092")
        if any(int(port) > 65535 for port in re.findall(r":(\d+)(?:,|$)", ",".join(addresses))):
            raise ValueError("a port is at most 65535")
        return ",".join(addresses)

    @field_validator("timezone", "input_timezone")
    @classmethod
    def _check_zone(cls, name: str | None) -> str | None:
        try:
            return name and ZoneInfo(name).key
        except (KeyError, ValueError, OSError):
            raise ValueError(f"{name!r} is no time zone; use a name such as UTC or Asia/Shanghai") from None

    @field_validator("resource_encoding")
    @classmethod
    def _check_encoding(cls, name: str) -> str:
        try:
            "a".encode(name)
        except LookupError:
            raise ValueError(f"{name!r} is no text encoding; use a name such as utf-8 or gbk") from None
        return name

    @field_validator("start_from")
    @classmethod
    def _check_start(cls, start: str) -> str:
        if start.lower() in ("earliest", "latest"):
            return start.lower()
        try:
            parse_time(start, UTC)
        except ValueError:
            raise ValueError("expected earliest, latest or a time such as 2020-08-15T09:00") from None
        return start

    @field_validator("schema_registry", "kafka_oauth_token_url")
    @classmethod
    def _check_http_url(cls, url: SecretStr | str | None) -> SecretStr | str | None:
        if url is not None:
            parts = _split_url(url if isinstance(url, str) else url.get_secret_value())
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("expected a URL that starts with http:// or https://")
        return url

    @field_validator("kafka_oauth_extensions")
    @classmethod
    def _check_extensions(cls, text: str | None) -> str | None:
        if not all(re.fullmatch("[A-Za-z]+=[ -~]+", entry) for entry in _split(text or "")):
            raise ValueError("expected a comma list of name=value, such as logicalCluster=lkc-1")
        return text

    @field_validator("schema_registry_headers")
    @classmethod
    def _check_headers(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch("[A-Za-z0-9-]+=[ -~]+", entry) for entry in entries):
            raise ValueError("expected a comma list of name=value, such as target-sr-cluster=lsrc-1")
        return entries

    @field_validator("redis_url", "mysql_url")
    @classmethod
    def _check_url(cls, url: SecretStr | None, info: ValidationInfo) -> SecretStr | None:
        if url is None:
            return None
        is_redis = info.field_name == "redis_url"
        parts = _split_url(url.get_secret_value())
        if is_redis and parts.scheme not in ("redis", "rediss", "unix"):
            raise ValueError("expected a URL such as redis://localhost:6379/0")
        if not is_redis and (parts.scheme not in ("mysql", "mariadb") or not parts.path.strip("/")):
            raise ValueError("expected a URL such as mysql://user:password@localhost:3306/adflow")
        return url

    @property
    def spare_topics(self) -> bool:
        return self._spare_topics

    def use_spare_topics(self, spare: bool) -> None:
        self._spare_topics = spare

    def with_spare_topics(self, spare: bool) -> Self:
        copy = self.model_copy()
        copy.use_spare_topics(spare)
        return copy

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.timezone)

    @property
    def input_zone(self) -> ZoneInfo:
        return ZoneInfo(self.input_timezone or self.timezone)


def unknown_variables() -> dict[str, str]:
    """The variables that look like adflow's and are no setting, each with the one that was meant, or ""."""
    values: dict[str, str | None] = {}
    if Path(".env").is_file():
        with Path(".env").open(encoding="utf-8-sig") as file:
            for line in parse_stream(file):
                named = re.match(r"\s*(?:\w+\s+)?(ADFLOW_\w+)", line.original.string, re.IGNORECASE)
                if named and line.value is None:
                    raise UserError(f"{named[1]}: its line in .env cannot be read; write it as NAME=value")
                if line.key:
                    values[line.key] = line.value
    settings = [name.upper() for name in Settings.model_fields]
    unknown = {}
    for variable, value in sorted((values | dict(os.environ)).items()):
        prefix, _, name = re.sub(r"^AD[_-]?FLOW[_.-]*", "ADFLOW_", variable.upper()).partition("_")
        if not value or _NOT_SETTINGS.fullmatch(name):
            continue
        if name in settings:
            if variable.upper() != f"ADFLOW_{name}" and get_close_matches(prefix, ["ADFLOW"], cutoff=0.8):
                unknown[variable] = f"ADFLOW_{name}"
        elif prefix == "ADFLOW":
            meant = _nearest(name, settings)
            unknown[variable] = meant and f"ADFLOW_{meant}"
    return unknown


def _nearest(name: str, settings: list[str]) -> str:
    """The setting that is spelt almost like the name, has all of its words, or is its beginning."""
    words = set(re.split("[_.-]", name))
    related = get_close_matches(name, settings, cutoff=0.75)
    for setting in settings:
        if words <= set(setting.split("_")) or name.startswith(f"{setting}_"):
            related.append(setting)
    if words & {"TZ", "ZONE"}:
        related.append("TIMEZONE")
    return next(iter(get_close_matches(name, related, 1, cutoff=0)), "")


def load_settings(**overrides: Any) -> Settings:
    """Read the settings; an override that is not None wins. Raises UserError, which never quotes a secret."""
    try:
        for variable, meant in unknown_variables().items():
            if meant:
                raise UserError(
                    f"{variable} is no setting; rename it to {meant} if you meant that, or unset it"
                )
        return Settings(**{name: value for name, value in overrides.items() if value is not None})
    except ValidationError as error:
        problems = (
            f"ADFLOW_{str(problem['loc'][0]).upper()}: {problem['msg'].removeprefix('Value error, ')}"
            for problem in error.errors()
        )
        raise UserError("; ".join(problems)) from None
    except UnicodeDecodeError:
        raise UserError(".env is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise UserError(f"cannot read .env ({error.strerror}); check its permissions") from None

"""A click's province and city from its address, by a MaxMind DB file of cities.

Such a file is a binary tree over an address's bits, whose leaves point to records. The library takes tens of
microseconds for a lookup, so the tree is walked here for all of a frame's addresses at once, and the library
reads each record only the first time that a click leads to it.
"""

from __future__ import annotations

import hashlib
import logging
import shutil
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from socket import AF_INET, AF_INET6, inet_pton
from tempfile import NamedTemporaryFile
from typing import Any

import maxminddb

from adflow.errors import UserError
from adflow.formats.cells import parse_id
from adflow.formats.files import name_of
from adflow.jobs.clicks.click import UNKNOWN, mapped_fields
from adflow.lazy import np, pl
from adflow.settings import Settings

log = logging.getLogger(__name__)

# In a key of `day_mappings`, this and the file's `key` follow the mapping.
PLACED_BY = ", placed by "
# A file in which none of so many networks has a city or a province is of another kind.
_SAMPLED_NETWORKS = 5000
_DAMAGED = (maxminddb.InvalidDatabaseError, ValueError, TypeError, SystemError)


class Places:
    def __init__(self, path: Path, language: str) -> None:
        """Raises UserError for a file that is missing, is not one of cities, or lacks the language."""
        self._language, name = language, f"ADFLOW_GEOIP or --geoip: {name_of(path)}"
        try:
            # The library maps its file into memory. It gets a copy, so an update in place cannot harm it.
            with path.open("rb") as file, NamedTemporaryFile() as copy:
                shutil.copyfileobj(file, copy)
                copy.seek(0)
                # This tells `verify` whether it has the file by which a day's clicks were placed.
                self.key = f"{hashlib.file_digest(copy, 'sha256').hexdigest()[:16]} {language}"
                self._reader = maxminddb.open_database(copy.name)
                self._read_tree(copy.name)
            sample = [record for _, record in islice(self._reader, _SAMPLED_NETWORKS)]
        except OSError as error:
            raise UserError(f"{name} cannot be read: {error.strerror}") from None
        except _DAMAGED:
            raise UserError(f"{name} is not a whole MaxMind DB file; unpack it, and name the .mmdb") from None
        languages = {each for record in sample for names in _names(record) for each in names}
        if not languages:
            raise UserError(f"{name} has no cities; use a file of cities, not of countries or networks")
        if language not in (languages := languages.union(self._reader.metadata().languages)):
            raise UserError(
                f"{name} has no names in {language:.20}; "
                f"set ADFLOW_GEOIP_LANGUAGE to one of {', '.join(sorted(languages)):.200}"
            )

    def _read_tree(self, path: str) -> None:
        """Node n's children are at 2n and 2n + 1. Each record becomes a node that leads to itself."""
        metadata = self._reader.metadata()
        self._nodes, width = metadata.node_count, metadata.record_size // 4
        packed = np.fromfile(path, np.uint8, self._nodes * width).reshape(self._nodes, width)
        children, whole = np.zeros((self._nodes, 2, 4), np.uint8), width // 2
        children[:, 0, -whole:], children[:, 1, -whole:] = packed[:, :whole], packed[:, -whole:]
        if width == 7:  # The middle byte has the top four bits of both.
            children[:, 0, 0], children[:, 1, 0] = packed[:, 3] >> 4, packed[:, 3] & 15
        tree = children.view(">u4").ravel().astype(np.int32)
        is_leaf = tree >= self._nodes
        records, numbers = np.unique(tree[is_leaf], return_inverse=True)
        tree[is_leaf] = numbers + self._nodes
        self._tree = np.concatenate([tree, np.arange(len(records), dtype=np.int32).repeat(2) + self._nodes])
        # For each record its row of `_places`, or -1 while it has not been read.
        self._rows = np.full(len(records), -1, np.int32)
        self._places = pl.DataFrame(schema={"province": pl.String, "city": pl.String})
        # For each family, the node that each value of an address's first two bytes leads to.
        prefixes = np.arange(1 << 16, dtype=">u2").view(np.uint8).reshape(-1, 2)
        root = np.zeros(1, np.int32)
        self._starts: dict[int, np.ndarray] = {AF_INET: self._walk(root.repeat(1 << 16), prefixes)}
        if metadata.ip_version == 6:  # It has the IPv4 addresses under 96 bits of zero.
            ipv4_root = self._walk(root, np.zeros((1, 12), np.uint8))
            self._starts[AF_INET6] = self._starts[AF_INET]
            self._starts[AF_INET] = self._walk(ipv4_root.repeat(1 << 16), prefixes)

    def _walk(self, nodes: np.ndarray, addresses: np.ndarray) -> np.ndarray:
        """Follow each row of bytes from its node."""
        nodes = nodes.copy()
        for column in addresses.T:
            if not len(unfinished := np.flatnonzero(nodes < self._nodes)):
                break
            reached, byte = nodes[unfinished], column[unfinished]
            for shift in range(7, -1, -1):
                reached = self._tree.take(2 * reached + (byte >> shift & 1))
            nodes[unfinished] = reached
        return nodes

    def fill(self, clicks: pl.DataFrame) -> pl.DataFrame:
        """Give a place to each click that has an address, and neither a province nor a city."""
        if "ip" not in clicks:
            return clicks
        has_none = (clicks["province"] == UNKNOWN) & (clicks["city"] == UNKNOWN)
        is_ipv6 = clicks["ip"].str.contains(":", literal=True)
        rows = np.full(len(clicks), -1, np.int32)
        for family in self._starts:
            is_wanted = (has_none & (is_ipv6 if family == AF_INET6 else ~is_ipv6)).fill_null(False)
            if is_wanted.any():
                rows[is_wanted.to_numpy()] = self._look_up(family, clicks["ip"].filter(is_wanted))
        if not (is_placed := pl.Series(rows >= 0)).any():
            return clicks
        found = self._places[np.maximum(rows, 0)]
        return clicks.with_columns(column.zip_with(is_placed, clicks[column.name]) for column in found)

    def _look_up(self, family: int, addresses: pl.Series) -> np.ndarray:
        """Each address's row of `_places`."""
        if family == AF_INET:
            packed = addresses.str.split(".").explode().cast(pl.UInt8).to_numpy()
        else:
            packed = np.frombuffer(b"".join(map(partial(inet_pton, family), addresses.to_list())), np.uint8)
        packed = packed.reshape(len(addresses), -1)
        starts = self._starts[family][packed[:, 0].astype(np.int32) << 8 | packed[:, 1]]
        records = np.maximum(self._walk(starts, packed[:, 2:]) - self._nodes, 0)
        if len(unread := np.flatnonzero(self._rows[records] < 0)):
            new, firsts = np.unique(records[unread], return_index=True)
            places = [self.place_of(address) for address in addresses.gather(unread[firsts])]
            self._rows[new] = np.arange(len(new)) + len(self._places)
            self._places.extend(pl.DataFrame(places, self._places.schema, orient="row"))
        rows: np.ndarray = self._rows[records]
        return rows

    def place_of(self, address: str) -> tuple[str, str]:
        """The province and city by the library alone. A name that the language lacks is taken in English."""
        if ":" in address and AF_INET6 not in self._starts:
            return UNKNOWN, UNKNOWN
        try:
            province, city = (
                each.get(self._language) or each.get("en") for each in _names(self._reader.get(address))
            )
        except _DAMAGED:
            log.warning("A record of ADFLOW_GEOIP is damaged, so its clicks get no place; replace the file")
            return UNKNOWN, UNKNOWN
        return _as_field(province), _as_field(city)


def _names(record: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The names of the largest subdivision and of the city, by language."""
    province, city = {}, {}
    with suppress(LookupError, TypeError, ValueError):
        province = dict(record["subdivisions"][0]["names"])
    with suppress(LookupError, TypeError, ValueError):
        city = dict(record["city"]["names"])
    return province, city


def _as_field(name: object) -> str:
    with suppress(ValueError):
        if isinstance(name, str) and (text := parse_id(name)):
            return text
    return UNKNOWN


def read_places(settings: Settings) -> Places | None:
    if not settings.geoip:
        return None
    places = Places(settings.geoip, settings.geoip_language)
    if "ip" not in mapped_fields(settings):
        log.warning("ADFLOW_GEOIP places no click until ADFLOW_CLICK_FIELDS (--fields) names ip, as in ip=ip")
    return places

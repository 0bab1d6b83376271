"""Sets of IP ranges. An address is its 4 or 16 bytes, which compare as the addresses do."""

from base64 import b64decode, b64encode
from bisect import bisect_left
from collections.abc import Callable, Iterable
from socket import AF_INET, AF_INET6, inet_pton

from adflow.formats.rejects import quote

# The first and the last address.
Range = tuple[bytes, bytes]

_WIDTHS = {"v4": 4, "v6": 16}
_IPV4_IN_IPV6 = bytes(10) + b"\xff\xff"
# One range in so many has its last address in an index. The others take no object of their own.
_INDEX_STEP = 8


def parse_range(text: str) -> Range:
    """Read 192.0.2.7, 192.0.2.0/24 or 192.0.2.10-192.0.2.20, or the same in IPv6. Raises ValueError."""
    try:
        first, last = _network(text) if "/" in text else _span(text)
    except (OSError, ValueError, OverflowError):
        raise ValueError(
            f"{quote(text)} is not an address or a range; write it as 192.0.2.7, 192.0.2.0/24, "
            "192.0.2.10-192.0.2.20 or 2001:db8::/32"
        ) from None
    if len(first) != len(last) or first > last:
        raise ValueError(f"{quote(text)} must run from a lower address to a higher one of the same version")
    if first.startswith(_IPV4_IN_IPV6) and last.startswith(_IPV4_IN_IPV6):
        return first[-4:], last[-4:]
    return first, last


def merge(ranges: Iterable[Range]) -> dict[str, str]:
    """The argument of `in_ranges`: each IP version's disjoint ranges, in order. This is a stored format."""
    bounds: dict[int, list[bytes]] = {width: [] for width in _WIDTHS.values()}
    for first, last in sorted(ranges):
        merged = bounds[len(first)]
        if merged and int.from_bytes(first) <= int.from_bytes(merged[-1]) + 1:
            merged[-1] = max(merged[-1], last)
        else:
            merged += first, last
    return {version: b64encode(b"".join(bounds[width])).decode() for version, width in _WIDTHS.items()}


def count_ranges(merged: dict[str, str]) -> int:
    return sum(len(b64decode(merged[version])) // (2 * width) for version, width in _WIDTHS.items())


def membership(merged: dict[str, str]) -> Callable[[str], bool]:
    """A function that says whether a text is an address in what `merge` gave."""
    by_width = {width: _search(b64decode(merged[version]), width) for version, width in _WIDTHS.items()}

    def contains(text: str) -> bool:
        try:
            address = _address(text).removeprefix(_IPV4_IN_IPV6)
        except OSError:
            return False
        return by_width[len(address)](address)

    return contains


def _search(bounds: bytes, width: int) -> Callable[[bytes], bool]:
    def last_address(start: int) -> bytes:
        return bounds[start + width : start + 2 * width]

    starts = range(0, len(bounds), 2 * width)
    index = [last_address(start) for start in starts[_INDEX_STEP - 1 :: _INDEX_STEP]]

    def contains(address: bytes) -> bool:
        low = bisect_left(index, address) * _INDEX_STEP
        at = bisect_left(starts, address, low, min(low + _INDEX_STEP - 1, len(starts)), key=last_address)
        return at < len(starts) and bounds[starts[at] : starts[at] + width] <= address

    return contains


def _network(text: str) -> Range:
    start, _, prefix = text.partition("/")
    address = _address(start)
    if not prefix.strip().isdecimal():
        raise ValueError(prefix)
    host_bits = (1 << len(address) * 8 - int(prefix)) - 1
    last = int.from_bytes(address) | host_bits
    return (last - host_bits).to_bytes(len(address)), last.to_bytes(len(address))


def _span(text: str) -> Range:
    first, dash, last = text.partition("-")
    return _address(first), _address(last if dash else first)


def _address(text: str) -> bytes:
    return inet_pton(AF_INET6 if ":" in text else AF_INET, text.strip())

"""An epoch names one state of an app: its topics, and the offsets that data folders and outputs hold of them.

A new app's is 32 random hexadecimal digits. A restore or a repartition keeps the first half, and puts the
time in the second. So the epochs alone tell whether a folder or an output comes from an earlier state of this
app, and may be rebuilt unasked. A restore under another name makes another app, with another first half.
"""

from hashlib import sha256

_SHARED = 16
# This sorts after every hexadecimal digit.
_MARK = "x"


def successor(epoch: str, now_ms: int) -> str:
    earlier_ms = int(epoch[_SHARED + 1 :]) if epoch[_SHARED : _SHARED + 1] == _MARK else 0
    return f"{epoch[:_SHARED]}{_MARK}{max(now_ms, earlier_ms + 1):015}"


def renamed(epoch: str, app_id: str) -> str:
    return sha256(f"{epoch[:_SHARED]} {app_id}".encode()).hexdigest()[: 2 * _SHARED]


def are_related(epoch: str, other: str) -> bool:
    return epoch[:_SHARED] == other[:_SHARED]


def succeeds(epoch: str, other: str) -> bool:
    """Whether `epoch` is a later state of the app that had `other`."""
    return epoch.startswith(other[:_SHARED] + _MARK) and epoch > other

"""The versions of a packed tensor's stored state. Headers are checked without PyTorch."""

from packmul._native import Error

# Version 4 adds the input scale, and 5 the input order.
OLDEST_VERSION = 3
STATE_VERSION = 5


def check_version(version: object) -> None:
    if type(version) is not int or not OLDEST_VERSION <= version <= STATE_VERSION:
        advice = "" if type(version) is int and version < OLDEST_VERSION else " Upgrade packmul."
        raise Error(
            f"load: the packed tensor was saved in version {version!r} of packmul's layout, and "
            f"this release reads versions {OLDEST_VERSION} to {STATE_VERSION}.{advice}"
        )

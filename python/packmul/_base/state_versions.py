"""The versions of what pickles and files hold. Headers are checked without PyTorch."""

from packmul._native import Error

# Version 4 adds the input scale, and 5 the input order.
OLDEST_VERSION = 3
STATE_VERSION = 5


def check_version(
    version: object,
    what: str = "packed tensor",
    oldest: int = OLDEST_VERSION,
    newest: int = STATE_VERSION,
) -> None:
    if type(version) is not int or not oldest <= version <= newest:
        known = f"versions {oldest} to {newest}" if oldest < newest else f"version {newest}"
        advice = "" if type(version) is int and version < oldest else " Upgrade packmul."
        raise Error(
            f"load: the {what} was saved in version {version!r} of packmul's layout, and this "
            f"release reads {known}.{advice}"
        )

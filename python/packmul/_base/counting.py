"""Integer arithmetic on sizes."""


def divided_up(size: int, step: int) -> int:
    """How many steps cover the size."""
    return -(-size // step)

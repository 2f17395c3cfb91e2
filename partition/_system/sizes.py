"""Numbers of bytes, as people write them."""

import math
import re

_UNITS = "KMGT"
_SIZE = re.compile(rf"\s*((?:\d+\.?\d*|\.\d+)(?:E\+?\d\d?)?)\s*(?:([{_UNITS}])(I?))?B?\s*")


def parse_size(size: object, keyword: str = "max_memory") -> int:
    """Return a size in bytes.

    >>> parse_size("20GB"), parse_size("1.5 KiB"), parse_size(512)
    (20000000000, 1536, 512)
    """
    number = 0
    if found := _SIZE.fullmatch(str(size).upper()):
        amount, unit, is_binary = found.groups()
        power = _UNITS.index(unit) + 1 if unit else 0
        number = int(float(amount) * (1024 if is_binary else 1000) ** power)
    if number <= 0:
        raise ValueError(f"{keyword}={size!r} is not a size. Pass bytes, or text such as '20GB'.")
    return number


def readable(size: float) -> str:
    """Return a size for people.

    >>> readable(20e9), readable(512)
    ('20.0 GB', '512 B')
    """
    power = min(len(_UNITS), int(math.log10(max(size, 1)) // 3))
    return f"{size / 1000**power:.1f} {_UNITS[power - 1]}B" if power else f"{size:.0f} B"

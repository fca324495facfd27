"""What goes to standard error while the work goes on: notices and progress."""

import warnings
from collections.abc import Collection
from typing import Any


class Notice(UserWarning):
    """Something in the data that a reader of the figures should know. Commands print it."""


def printable(text: str) -> str:
    """Ids and names come from users' files, and must not break a line or steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def listing(names: Collection[object], most: int = 5) -> str:
    shown = sorted(map(str, names))[:most]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, shown)) + more


def notify(message: str) -> None:
    warnings.warn(printable(message), Notice, stacklevel=2)


def progress_bar(title: str, total: int, is_wanted: bool, **options: Any) -> Any:
    """A tqdm bar that shows only on a terminal."""
    from tqdm import tqdm

    options = {"leave": False} | options
    return tqdm(desc=title, total=total, disable=None if is_wanted else True, **options)

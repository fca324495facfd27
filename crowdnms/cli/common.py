"""What the commands share."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from typing import Any


def add_command(
    commands: Any, run: Callable[[argparse.Namespace], None]
) -> argparse.ArgumentParser:
    """A subcommand with the name and docstring of `run`."""
    parser = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
    parser.set_defaults(run=run)
    return parser


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace outputs that exist")


def how_many(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def natural(text: str) -> int:
    if int(text) < 0:
        raise argparse.ArgumentTypeError(f"must be at least 0, got {text}")
    return int(text)


def install_hint(extra: str) -> str:
    """pip keeps the crowdnms that is installed, from wherever it came, and adds the extra."""
    return f'run: pip install "crowdnms[{extra}]"'


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The first column is flush left, and the others flush right."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])])
        for line in lines
    )


def add_label_choices(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--category", help="the class of the labels, by name or id")
    parser.add_argument("--split", metavar="NAME", help="the subset of the labels, such as test")

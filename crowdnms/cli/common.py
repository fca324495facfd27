"""What the commands share."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any


def add_command(
    commands: Any, run: Callable[[argparse.Namespace], None]
) -> argparse.ArgumentParser:
    """A subcommand with the name and docstring of `run`."""
    parser = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
    parser.set_defaults(run=run)
    return parser


def natural(text: str) -> int:
    if int(text) < 0:
        raise argparse.ArgumentTypeError(f"must be at least 0, got {text}")
    return int(text)


def refuse_overwrite(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise ValueError(f"{path} is an input or another output, and would be overwritten")
        if path.is_dir():
            raise ValueError(f"{path} is a folder; name a file")
        taken.add(path.resolve())


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The first column is flush left, and the others flush right."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])])
        for line in lines
    )

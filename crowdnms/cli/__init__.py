"""The `crowdnms` command."""

import argparse
import contextlib
import io
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from .. import __version__
from .._io.notices import Notice, printable
from . import compare, demo, evaluate, export, predict, scenes, train
from .common import install_hint

_EXTRAS = dict.fromkeys(
    ("av", "hotcoco", "matplotlib", "msgspec", "PIL", "scipy", "tqdm", "yaml"), "eval"
)
_EXTRAS |= dict.fromkeys(("timm", "torch", "torchvision"), "detector")
_EXTRAS |= dict.fromkeys(("google", "onnx", "onnxruntime"), "onnx")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


@contextlib.contextmanager
def _printing_notices() -> Iterator[None]:
    """Each notice once, as a plain line."""
    shown, show_other = set(), warnings.showwarning

    def show(message: Any, category: type[Warning], *place: Any, **options: Any) -> None:
        if category is not Notice:
            show_other(printable(str(message)), category, *place, **options)
        elif str(message) not in shown:
            shown.add(str(message))
            print(f"note: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.simplefilter("always", Notice)
        warnings.showwarning = show
        yield


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="crowdnms", description="Non-maximum suppression for crowds.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, dest="command")
    for module in (demo, scenes, evaluate, compare, train, predict, export):
        module.add_to(commands)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for "MR⁻²" in a narrow encoding
    arguments, status = parser.parse_args(argv), 1
    try:
        with _printing_notices():
            arguments.run(arguments)
        return 0
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _EXTRAS:
            raise
        extra = "detector" if arguments.command == "train" else _EXTRAS[package]
        message = f"this needs {package}; {install_hint(extra)}"
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except (ValueError, FloatingPointError, MemoryError) as error:
        message = str(error) or "out of memory"
    except KeyboardInterrupt as error:
        message, status = str(error) or "interrupted", 130
    print(f"crowdnms {arguments.command}: {printable(message)}", file=sys.stderr)
    return status

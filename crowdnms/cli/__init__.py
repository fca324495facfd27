"""The `crowdnms` command."""

import argparse
import io
import sys
from collections.abc import Sequence

from .. import __version__
from . import demo, detecting, scoring

_EXTRAS = dict.fromkeys(("matplotlib", "msgspec", "PIL", "scipy", "tqdm"), "eval")
_EXTRAS |= dict.fromkeys(("timm", "torch", "torchvision"), "detector")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="crowdnms", description="Non-maximum suppression for crowds."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, dest="command")
    for module in (demo, scoring, detecting):
        module.add_commands(commands)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for "MR⁻²" in a narrow encoding
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
        return 0
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _EXTRAS:
            raise
        extra = "detector" if arguments.command in ("train", "predict") else _EXTRAS[package]
        message = f'this needs {package}; in the crowdnms folder run: pip install -e ".[{extra}]"'
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except (ValueError, FloatingPointError, MemoryError) as error:
        message = str(error) or "out of memory"
    except KeyboardInterrupt:
        return 130
    # Ids and names come from users' files, and must not break the line or steer the terminal.
    message = "".join(c if c.isprintable() else repr(c)[1:-1] for c in message)
    print(f"crowdnms {arguments.command}: {message}", file=sys.stderr)
    return 1

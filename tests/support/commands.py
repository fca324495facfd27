"""Runs the `crowdnms` command in this process."""

import contextlib
import io
import json

from crowdnms.cli import main


def run_with_notes(command, status=0):
    """Standard output, parsed for --json, and standard error."""
    words = command.split() if isinstance(command, str) else command
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        assert main(words) == status, err.getvalue()
    is_json = "--json" in words and not status
    return json.loads(out.getvalue()) if is_json else out.getvalue(), err.getvalue()


def run(command, status=0):
    """What a command prints or, if it is to fail, its one line of complaint."""
    out, err = run_with_notes(command, status)
    if not status:
        return out
    errors = [line for line in err.splitlines() if not line.startswith("note: ")]
    assert (out, len(errors)) == ("", 1)
    return errors[0]

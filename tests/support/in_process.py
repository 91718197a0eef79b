"""Running a command without the second that a new Python costs."""

import json
from types import SimpleNamespace

from click.testing import CliRunner

from redkiln.app.cli import main


def redkiln(*arguments, stdin=b""):
    """Like `support.commands.redkiln`, but a traceback is raised."""
    done = CliRunner().invoke(main, list(map(str, arguments)), input=stdin, catch_exceptions=False)
    return SimpleNamespace(returncode=done.exit_code, stdout=done.stdout, stderr=done.stderr)


def redkiln_json(*arguments):
    done = redkiln(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)

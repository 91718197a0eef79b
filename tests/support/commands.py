"""Running redkiln as a user does."""

import json
import subprocess
import sys
import time

COMMAND = [sys.executable, "-P", "-m", "redkiln.app.cli"]


def redkiln(*arguments, stdin=b""):
    done = subprocess.run([*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, timeout=900)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


def redkiln_json(*arguments, stdin=b""):
    done = redkiln(*arguments, "--json", stdin=stdin)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def assert_clear_error(done, *words):
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    assert 1 <= len(done.stderr.splitlines()) <= 2, done.stderr
    assert all(word in done.stderr for word in words), done.stderr


def returned(job):
    """What a generator returns."""
    try:
        while True:
            next(job)
    except StopIteration as end:
        return end.value


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)

"""The end of a log file, and then what is added to it."""

import codecs
import os
from pathlib import Path

_TAIL_BYTES = 2**18


class LogTail:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._read_to = 0
        self._file_id: int | None = None
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def more(self) -> str:
        """What came since the last call, or the last part of that if it is much. A rotated log starts again."""
        try:
            file = self.path.open("rb")
        except FileNotFoundError:
            return ""
        with file:
            status = os.fstat(file.fileno())
            if status.st_ino != self._file_id or status.st_size < self._read_to:
                self._file_id, self._read_to = status.st_ino, 0
            start = file.seek(max(self._read_to, status.st_size - _TAIL_BYTES))
            data = file.read(_TAIL_BYTES)
        skipped, self._read_to = start > self._read_to, start + len(data)
        if skipped:
            self._decoder.reset()
            return "[earlier lines are in the file]\n" + self._decoder.decode(data.partition(b"\n")[2] or data)
        return self._decoder.decode(data)

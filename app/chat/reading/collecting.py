"""All that is attached to one message, within the limits."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace

from msgspec.structs import replace as changed

from redkiln.app.chat.attachments import Attachment
from redkiln.app.chat.reading.files import Manner, read_file
from redkiln.app.chat.reading.refusal import Unreadable
from redkiln.app.chat.reading.targets import Target
from redkiln.app.config.file import preferences
from redkiln.engine.common.errors import RedkilnError, Stopped, from_os_error
from redkiln.engine.common.units import MIB, size
from redkiln.engine.common.user_files import LARGEST_TEXT

MOST_IMAGES, MOST_IMAGE_BYTES = 16, 64 * MIB


class Collection:
    """Reading may take seconds. What fails adds nothing."""

    def __init__(self, already: Sequence[Attachment] = (), stop: threading.Event | None = None) -> None:
        self.attachments: list[Attachment] = []
        self.warnings: list[str] = []
        self._already, self._stop = already, stop

    def add(self, target: Target) -> None:
        manner = Manner(target.encoding, preferences().text_encoding, target.keeps_source, self._check_stop)
        warnings: list[str] = []
        try:
            if target.path.is_dir():
                files = self._within_limits(self._folder(target, manner, warnings), target)
            elif target.path.is_file():
                file, warning = read_file(target.path, target.path.name, manner)
                files, warnings = self._within_limits([file], target), [warning]
            else:  # reading a pipe or a device might never end
                raise RedkilnError(f"{target} is {'not a file' if target.path.exists() else 'a link to nothing'}.")
        except OSError as error:
            raise from_os_error(error) from error
        self.attachments += files
        self.warnings += filter(None, warnings)

    def _folder(self, target: Target, manner: Manner, warnings: list[str]) -> Iterable[Attachment]:
        from redkiln.app.chat.reading.folders import SECRET, Walk, holds_private_key  # slow to import

        walk, count = Walk(target.path, target.pattern, self._check_stop), 0
        # The model is told no more of the path than the folder's own name.
        top = target.path.resolve().name.encode(errors="replace").decode()
        source = f"{top}/{target.pattern or ''}".encode(errors="replace").decode()
        # A project's HTML is code.
        manner = manner if target.pattern else replace(manner, keeps_source=True)
        for name in walk.names():
            self._check_stop()
            try:
                file, warning = read_file(target.path / name, f"{top}/{name}", manner)
            except Unreadable as error:
                walk.left_out.add(error.reason, name)
                continue
            if holds_private_key(file.text):
                walk.left_out.add(SECRET, name)
            elif file.image and not target.pattern:
                walk.left_out.add("image", name)
            else:
                count += 1
                warnings.append(warning)
                yield changed(file, source=source)
        if not (left_out := str(walk.left_out)) and not count:
            raise RedkilnError(f"No file matches {target}." if target.pattern else f"The folder {target} is empty.")
        if not count:
            raise RedkilnError(f"All of {target} is left out: {left_out}.", "Name a file by itself to attach it.")
        warnings.append(left_out and f"Left out of {target}: {left_out}.")

    def _within_limits(self, files: Iterable[Attachment], target: Target) -> list[Attachment]:
        """Each once, however often it is named."""
        held = {(file.name, file.text, file.image) for file in (*self._already, *self.attachments)}
        length = sum(len(text) for _, text, _ in held)
        pictures, new = [len(image) for *_, image in held if image], []
        for file in files:
            if (file.name, file.text, file.image) in held:
                continue
            new.append(file)
            pictures += [len(file.image)] if file.image else []
            if (length := length + len(file.text)) > LARGEST_TEXT:
                limit = f"{size(LARGEST_TEXT)} of text"
            elif len(pictures) > MOST_IMAGES or sum(pictures) > MOST_IMAGE_BYTES:
                limit = f"{MOST_IMAGES} images, of {size(MOST_IMAGE_BYTES)} together"
            else:
                continue
            raise RedkilnError(f"{target} is too large: a message may have {limit}.", "Attach less.")
        return new

    def _check_stop(self) -> None:
        if self._stop and self._stop.is_set():
            raise Stopped

"""Which of a repo's GGUF files a pull means. Names say little, so a file's header has the last word."""

import re
from collections.abc import Generator
from dataclasses import replace

from redkiln.app.library.hub.remote import Refused, RemoteFile, Repo
from redkiln.app.library.hub.remote_header import remote_header
from redkiln.app.library.hub.variants import Variant, default_variants, list_variants
from redkiln.app.library.local.projectors import is_projector_name, precision_rank, projectors_by_name
from redkiln.app.library.local.suitability import other_kind
from redkiln.engine.api.events import Progress
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.gguf.header import Header
from redkiln.engine.gguf.projectors import projector_mismatch


class Chooser:
    def __init__(self, repo: Repo) -> None:
        self._repo = repo
        self._headers: dict[tuple[RemoteFile, ...], Header] = {}
        self.variants = list_variants(repo)
        """Each gets its `other_kind` when its header is read."""

    def choose(self, quant: str) -> Generator[Progress, None, Variant | None]:
        """The one chat model that `quant` names, or the default one. None if there is none, or several."""
        if quant:
            return (yield from self._only_model(self.named(quant)))
        for candidates in default_variants(self.variants):
            if variant := (yield from self._only_model(candidates)):
                return variant
        return (yield from self._only_model((yield from self.models())))

    def drafter_for(self, model: Variant) -> Generator[Progress, None, Variant | None]:
        """The repo's `mtp-*.gguf` that was made for it, unless it has a draft layer of its own."""
        heads = [one for one in self.variants if re.match(r"(?i)mtp[-_.]", one.files[0].name) and not one.joined_name]
        if not heads:
            return None
        from redkiln.engine.models.drafters import has_draft_layer, is_draft_head, mismatch  # slow to import

        # A coarser one is right less often, and a finer one is only slower.
        for head in sorted(heads, key=lambda one: (one.stated_quant != "Q8_0", one.bytes)):
            yield Progress(f"Reading the header of {head.files[0].name}")
            ours, theirs = self._header(model), self._header(head)
            if not ours or has_draft_layer(ours):
                return None
            if theirs and is_draft_head(theirs) and not mismatch(ours, theirs):
                return head
        return None

    def projector_for(self, model: Variant) -> Generator[Progress, None, Variant | None]:
        """The repo's `mmproj` file with which it reads images."""
        found = {one.files[0].name: one for one in self.variants if is_projector_name(one.files[0].name)}
        models = [one for one in self.variants if not one.other_kind]
        names = projectors_by_name(model.files[0].name, found, (one.files[0].name for one in models))
        if not names and len({one.family for one in models}) == 1:  # a tuned model's may keep its base's name
            names = sorted(found, key=precision_rank)
        for name in names:
            yield Progress(f"Reading the header of {name}")
            ours, theirs = self._header(model), self._header(found[name])
            if ours and theirs and not projector_mismatch(ours, theirs):
                return found[name]
        return None

    def named(self, quant: str) -> list[Variant]:
        exact = [one for one in self.variants if one.quant == quant]
        return exact or [one for one in self.variants if one.stated_quant == quant]

    def models(self) -> Generator[Progress, None, list[Variant]]:
        """Those to offer. Files that differ only in their quant are taken to be of the first one's kind."""
        kinds: dict[str, str] = {}
        for variant in self.variants:
            if not variant.other_kind and variant.family not in kinds:
                kinds[variant.family] = yield from self._kind_of(variant)
        self.variants = [replace(one, other_kind=one.other_kind or kinds.get(one.family, "")) for one in self.variants]
        return [one for one in self.variants if not one.other_kind]

    def _only_model(self, candidates: list[Variant]) -> Generator[Progress, None, Variant | None]:
        models = []
        for variant in candidates:
            if not (variant.other_kind or (yield from self._kind_of(variant))):
                models.append(variant)
            if len(models) > 1:
                return None
        return models[0] if models else None

    def _kind_of(self, variant: Variant) -> Generator[Progress, None, str]:
        yield Progress(f"Reading the header of {variant.files[0].name}")
        if not (header := self._header(variant)):
            return ""
        kind = other_kind(header)
        self.variants = [replace(one, other_kind=kind) if one == variant else one for one in self.variants]
        return kind

    def _header(self, variant: Variant) -> Header | None:
        if variant.files not in self._headers:
            try:
                self._headers[variant.files] = remote_header(self._repo, variant)
            except RedkilnError as error:
                if isinstance(error, Refused):
                    raise
                return None  # it may be of a later GGUF version; listings and loads say what is wrong with it
        return self._headers[variant.files]

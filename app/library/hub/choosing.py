"""Which of a repo's GGUF files a pull means. Names say little, so a file's header has the last word."""

from collections.abc import Generator
from dataclasses import replace

from redkiln.app.library.hub.remote import Refused, Repo
from redkiln.app.library.hub.remote_header import remote_header
from redkiln.app.library.hub.variants import Variant, default_variants, list_variants
from redkiln.app.library.local.suitability import other_kind
from redkiln.engine.api.events import Progress
from redkiln.engine.common.errors import RedkilnError


class Chooser:
    def __init__(self, repo: Repo) -> None:
        self._repo = repo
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
        try:
            kind = other_kind(remote_header(self._repo, variant))
        except RedkilnError as error:
            if isinstance(error, Refused):
                raise
            return ""  # it may be of a later GGUF version; listings and loads say what is wrong with it
        self.variants = [replace(one, other_kind=kind) if one == variant else one for one in self.variants]
        return kind

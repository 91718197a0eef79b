"""A repo's GGUF files, grouped into what can be pulled."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from redkiln.app.library.hub.remote import RemoteFile, Repo
from redkiln.app.library.local.naming import PIECE_SUFFIX, SPLIT_SUFFIX, helper_kind, quant_of
from redkiln.engine.common.errors import RedkilnError

_PREFERRED_QUANTS = ("Q4_K_M", "UD-Q4_K_M", "Q4_K_S", "Q5_K_M", "Q4_0", "Q6_K", "Q8_0")
# Some of these have a chat model's very header. "feature-extraction" is left out: the Hub guesses it for chat models.
_OTHER_TASKS = {"sentence-similarity": "an embedding model", "text-ranking": "a reranker"}


@dataclass(frozen=True)
class Variant:
    quant: str
    """Or its file's name, where the quant is not enough."""
    files: tuple[RemoteFile, ...]
    """A split model's are in order."""
    other_kind: str = ""
    """What it is, if it is known to be no chat model."""

    @property
    def bytes(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def stated_quant(self) -> str:
        """The one that its name ends in, which other files may share."""
        return quant_of(_stem(self.files[0].name))

    @property
    def family(self) -> str:
        return _stem(self.files[0].name).removesuffix(self.stated_quant)

    @property
    def joined_name(self) -> str:
        """Where `files` are one GGUF cut into pieces, its name. Empty where each is a GGUF."""
        name = self.files[0].name
        return PIECE_SUFFIX.sub("", name) if PIECE_SUFFIX.search(name) else ""

    def require_all_parts(self) -> None:
        split = re.search(r"(?:-of-(\d{5})\.gguf|\.part\d+of(\d+))$", self.files[0].name, re.IGNORECASE)
        if split and (count := int(split[1] or split[2])) != len(self.files):
            cause = f"The repo has only {len(self.files)} of the {count} parts of {self.quant}."
            raise RedkilnError(cause, "Its upload may not have ended. Try later, or choose another quant.")


def list_variants(repo: Repo) -> list[Variant]:
    """By their names alone: the models, then the other files, each in the order of their paths."""
    groups: dict[str, list[RemoteFile]] = {}
    for file in sorted(repo.files, key=_in_order):
        if SPLIT_SUFFIX.search(PIECE_SUFFIX.sub("", file.name)):
            groups.setdefault(_stem(file.path), []).append(file)
    groups = {stem: _one_copy(files) for stem, files in groups.items()}
    kinds = {stem: helper_kind(files[0].name) for stem, files in groups.items()}
    quants = {stem: quant_of(stem) for stem in groups if not kinds[stem]}
    counts = Counter(quants.values())
    unique = {stem: quant for stem, quant in quants.items() if counts[quant] == 1}
    variants = (
        Variant(unique.get(stem) or re.sub(r"^\.|^$|[^\w.-]", "_", stem), tuple(files), kinds[stem] or task_kind(repo))
        for stem, files in groups.items()
    )
    return sorted(variants, key=lambda variant: bool(variant.other_kind))


def task_kind(repo: Repo) -> str:
    """What all its models are, if its owner says that they are not for chat."""
    return _OTHER_TASKS.get(repo.task or "", "")


def default_variants(variants: list[Variant]) -> Iterator[list[Variant]]:
    """Those of each usual quant, best first."""
    for quant in _PREFERRED_QUANTS:
        yield [one for one in variants if one.stated_quant == quant and not one.other_kind]


def default_quant(variants: list[Variant]) -> str:
    """Empty where none stands out."""
    groups = (*default_variants(variants), [one for one in variants if not one.other_kind])
    return next((group[0].quant for group in groups if len(group) == 1), "")


def _stem(path: str) -> str:
    return SPLIT_SUFFIX.sub("", PIECE_SUFFIX.sub("", path)).upper()


def _in_order(file: RemoteFile) -> str:
    """Piece 10 follows piece 9."""
    return re.sub(r"(?i)(?<=\.part)\d+(?=of\d+$)", lambda number: number[0].zfill(9), file.path)


def _one_copy(files: list[RemoteFile]) -> list[RemoteFile]:
    """A repo may hold a model both whole and split."""
    ggufs = [file for file in files if not PIECE_SUFFIX.search(file.name)]
    whole = [file for file in ggufs if (suffix := SPLIT_SUFFIX.search(file.name)) and not suffix[1]]
    return whole[:1] or ggufs or files

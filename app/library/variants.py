"""A repo's GGUF files, grouped into what can be pulled."""

import re
from dataclasses import dataclass

from redkiln.app.library.naming import SPLIT_SUFFIX, helper_kind, quant_of
from redkiln.app.library.remote import RemoteFile, Repo
from redkiln.engine.errors import RedkilnError

_PREFERRED_QUANTS = ("Q4_K_M", "UD-Q4_K_M", "Q4_K_S", "Q5_K_M", "Q4_0", "Q6_K", "Q8_0")


@dataclass(frozen=True)
class Variant:
    quant: str
    """Or its file's name, where the quant is not enough."""
    files: tuple[RemoteFile, ...]
    """A split model's are in order."""
    helper_kind: str = ""
    """Set for a file that only accompanies a model."""

    @property
    def bytes(self) -> int:
        return sum(file.size for file in self.files)

    def require_all_parts(self) -> None:
        split = re.search(r"-of-(\d{5})\.gguf$", self.files[0].name, re.IGNORECASE)
        if split and int(split[1]) != len(self.files):
            cause = f"The repo has only {len(self.files)} of the {int(split[1])} parts of {self.quant}."
            raise RedkilnError(cause, "Its upload may not have ended. Try later, or choose another quant.")


def list_variants(repo: Repo) -> list[Variant]:
    """The models, then the helpers, each in the order of their paths."""
    groups: dict[str, list[RemoteFile]] = {}
    for file in sorted(repo.files, key=lambda file: file.path):
        if SPLIT_SUFFIX.search(file.name):
            groups.setdefault(SPLIT_SUFFIX.sub("", file.path).upper(), []).append(file)
    kinds = {stem: helper_kind(files[0].name) for stem, files in groups.items()}
    quants = {stem: quant_of(stem) for stem in groups if not kinds[stem]}
    unique = {stem: quant for stem, quant in quants.items() if list(quants.values()).count(quant) == 1}
    variants = (
        Variant(unique.get(stem) or re.sub(r"^\.|^$|[^\w.-]", "_", stem), tuple(files), kinds[stem])
        for stem, files in groups.items()
    )
    return sorted(variants, key=lambda variant: bool(variant.helper_kind))


def default_quant(variants: list[Variant]) -> str:
    """Empty where none stands out."""
    quants = [variant.quant for variant in variants if not variant.helper_kind]
    return quants[0] if len(quants) == 1 else next((quant for quant in _PREFERRED_QUANTS if quant in quants), "")

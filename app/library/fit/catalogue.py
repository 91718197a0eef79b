"""A short list of models to start with."""

from functools import cache
from importlib.resources import files

import msgspec


class Listed(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    title: str
    repo: str
    quant: str
    bytes: int
    memory_gb: int
    """0 for the starter, which is for machines with no GPU."""
    billions: float
    active_billions: float | None = None
    about: str

    @property
    def spec(self) -> str:
        return f"{self.repo}:{self.quant}"

    @property
    def meant_for(self) -> str:
        return f"{self.memory_gb} GB" if self.memory_gb else "no GPU"


@cache
def catalogue() -> list[Listed]:
    table = files(__package__).joinpath("catalogue.toml").read_bytes()
    return msgspec.toml.decode(table, type=dict[str, list[Listed]])["model"]


def starter() -> Listed:
    return next(listed for listed in catalogue() if not listed.memory_gb)

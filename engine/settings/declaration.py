"""How a setting is declared: as a field of a record, annotated with its limits and an `About`.

The parser, the Tab key, the settings screen, the tuner and docs/reference.md all read these declarations.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
from msgspec import Meta, inspect

from redkiln.engine.common.units import size

EngineName = Literal["llamacpp", "triton"]
ENGINE_TITLES: dict[str, str] = {"llamacpp": "llama.cpp", "triton": "Triton"}
Group = Literal[
    "The app",
    "Memory",
    "Sampling",
    "Where a model runs",
    "Speed",
    "Experts outside VRAM",
    "Images",
    "Keys",
    "Kernel tiles",
    "Start-up variables",
]
"""In the order in which they are shown."""

Share = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=1, le=2**24)]
ByteCount = Annotated[int, Meta(ge=2**20)]


@dataclass(frozen=True)
class About:
    group: Group
    explanation: str
    """Whole sentences for a user. A value or a key stands in backticks."""
    auto: str = ""
    """What is taken where the default is None."""
    engine: EngineName | None = None
    """The only engine that takes it."""
    live: bool = False
    """It can change while the weights stay loaded."""
    shared: bool = False
    """Somebody else's knob file or rates record may set it, so it must name no path and run no code."""
    moves_layers: bool = False
    """It changes what fits, and so may move layers between the GPU and RAM."""
    see: str = ""
    """The page of the manual that says more."""


@dataclass(frozen=True)
class Declaration:
    name: str
    type: Any
    default: Any
    about: About

    @property
    def is_switch(self) -> bool:
        return bool in self._kinds

    @property
    def is_size(self) -> bool:
        return ByteCount in self._kinds

    @property
    def is_list(self) -> bool:
        return get_origin(self.type) is tuple

    @property
    def has_members(self) -> bool:
        """Each member has a key of its own, such as `tiles.gemm`."""
        return get_origin(self.type) is dict

    @property
    def choices(self) -> tuple[str, ...]:
        """Empty where the value is typed."""
        words = tuple(word for kind in self._kinds if get_origin(kind) is Literal for word in get_args(kind))
        return ("on", "off") if self.is_switch else words

    @property
    def limits(self) -> str:
        """For a number, what it may be."""
        whole = inspect.type_info(self.type)
        for kind in whole.types if isinstance(whole, inspect.UnionType) else (whole,):
            if isinstance(kind, inspect.IntType | inspect.FloatType) and not self.is_size:
                bounds = {"from": kind.ge, "above": kind.gt, "up to": kind.le, "below": kind.lt}
                words = [f"{word} {bound}" for word, bound in bounds.items() if bound is not None]
                return " ".join(["a whole number" if isinstance(kind, inspect.IntType) else "a number", *words])
        return ""

    @property
    def default_text(self) -> str:
        if self.is_list:
            return "none"
        return (
            size(self.default) if self.is_size and self.default else spelled(None if self.has_members else self.default)
        )

    @property
    def _kinds(self) -> tuple[Any, ...]:
        return self.type, *get_args(self.type)


def declarations(record: type[msgspec.Struct]) -> dict[str, Declaration]:
    declared = {}
    for field in msgspec.structs.fields(record):
        *annotation, about = get_args(field.type) or (None,)
        if not isinstance(about, About):
            raise TypeError(f"Declare {record.__name__}.{field.name} as Annotated[TYPE, About(...)].")
        kind = Annotated[*annotation] if len(annotation) > 1 else annotation[0]
        default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        declared[field.name] = Declaration(field.name, kind, default, about)
    return declared


def spelled(value: object) -> str:
    """As on a command line."""
    if isinstance(value, tuple):
        return ",".join(map(str, value)) or "none"
    return "auto" if value is None else ("on" if value else "off") if isinstance(value, bool) else str(value)

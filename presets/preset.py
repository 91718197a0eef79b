"""Per-card presets: `cards/NAME.toml`, each laid over the one that it inherits."""

from functools import cache
from importlib.resources import files
from typing import Any, Literal

import msgspec
from msgspec.structs import asdict, replace

Basis = Literal["measured", "derived", "reported"]


class _Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    pass


class MatvecTile(_Record, frozen=True):
    rows: int
    """With a multiple of 16, a program quantises its own output, which saves a launch."""
    groups: int
    """Groups of 32 weights that a row advances by."""
    warps: int
    unroll: int = 1
    """How many such advances are loaded at once."""
    wide_above_bytes: int | None = None
    """A larger matrix is loaded twice as far at once. Filled from `wide_loads` and the L2 size."""
    stagger: bool = False
    """Filled from the preset's `stagger`."""


class MatrixTile(_Record, frozen=True):
    """For the prefill GEMM: tokens by weight rows, `depth` columns a step."""

    tokens: int
    rows: int
    depth: int
    warps: int
    stages: int


class AttentionTile(_Record, frozen=True):
    queries: int
    keys: int
    warps: int
    stages: int
    slice: int = 0
    """If not 0, a head is multiplied so many elements at a time, to save registers."""


class SplitTile(_Record, frozen=True):
    """For decode attention, which splits the context until there are about `programs` programs."""

    programs: int
    keys: int
    warps: int
    stages: int
    slice: int = 0


class ScanTile(_Record, frozen=True):
    """For Gated DeltaNet's prefill, where a program carries `values` rows of one head's state."""

    values: int
    warps: int
    stages: int


class RowTile(_Record, frozen=True):
    """For kernels that stream over rows."""

    rows: int
    columns: int
    warps: int


class Preset(_Record, frozen=True):
    name: str
    matvec_qkv: MatvecTile
    matvec_attention_output: MatvecTile
    matvec_gate_up: MatvecTile
    matvec_down: MatvecTile
    matvec_head: MatvecTile
    matvec_router: MatvecTile
    matvec_expert_gate_up: MatvecTile
    matvec_expert_down: MatvecTile
    decode_attention: SplitTile
    wide_decode_attention: SplitTile
    """For heads of over 128 elements, as `wide_attention` is."""
    latent_decode_attention: SplitTile
    sparse_attention: SplitTile
    attention_merge: RowTile
    block_scores: RowTile
    """For an indexer: queries by blocks."""
    block_choice: RowTile
    streams_down: RowTile
    streams_up: RowTile
    quantise: RowTile
    sampling: RowTile
    gemm: MatrixTile
    short_gemm: MatrixTile
    short_chunk_programs: int
    """A short chunk's products and attention are split until they have about so many."""
    longest_fused_chunk: int
    """Up to so many tokens, dequantising a matrix for the vendor's GEMM would not pay."""
    expert_gemm: MatrixTile
    short_expert_gemm: MatrixTile
    """Takes the place of `expert_gemm` up to its own height."""
    expert_heights: tuple[tuple[int, int], ...]
    """Up to so many tokens an expert, `expert_gemm` is only so many tokens high."""
    attention: AttentionTile
    wide_attention: AttentionTile
    short_attention: AttentionTile
    wide_short_attention: AttentionTile
    routing: RowTile
    expert_admission: RowTile
    expert_fetch: RowTile
    expert_fetch_ahead: RowTile
    expert_streaming: RowTile
    delta_step: RowTile
    delta_chunk: ScanTile
    dequantise: RowTile
    rope: RowTile
    rowwise: RowTile
    prefill_chunk: int
    prefill_gemm: Literal["triton", "vendor"]
    prefill_attention: Literal["triton", "vendor"]
    wide_loads: bool
    stagger: bool
    persistent_kernel: bool
    persistent_programs: int
    l2_mib: int
    runtime_mib: int
    """What the GPU runtime itself takes of the card's memory."""
    llamacpp_prefill_chunk: int
    llamacpp_flash_attention: bool | Literal["auto"]
    triton_objection: str
    """Why the Triton engine cannot run on these cards; empty where it can."""
    draft_tiles: tuple[tuple[str, MatvecTile], ...]
    """By the tile that each replaces in a step of 2 to 4 tokens."""

    def with_load_switches(self) -> "Preset":
        """Pass `wide_loads` and `stagger` down to the matrix-vector tiles, where the kernels read them."""
        switches = {"wide_above_bytes": self.l2_mib * 2**20 if self.wide_loads else None, "stagger": self.stagger}
        tiles = {key: tile for key, tile in asdict(self).items() if isinstance(tile, MatvecTile)}
        return replace(self, **{key: replace(tile, **switches) for key, tile in tiles.items()})

    def for_tokens(self, tokens: int) -> "Preset":
        """Several tokens' activations and sums take the registers that further loads and rows would."""

        def narrowed(tile: MatvecTile) -> MatvecTile:
            is_crowded = tokens > 4 and tile.rows >= 16 and tile.rows * tile.groups > 64 * tile.warps
            warps = max(tile.warps, min(2 * tile.warps, 16)) if is_crowded else tile.warps
            return replace(tile, warps=warps, unroll=1, wide_above_bytes=None)

        names = ("matvec_qkv", "matvec_attention_output", "matvec_gate_up", "matvec_down", "matvec_head")
        tiles = {name: narrowed(getattr(self, name)) for name in names} | dict(self.draft_tiles if tokens <= 4 else ())
        return replace(self, **tiles) if tokens > 1 else self


class Entry(_Record, frozen=True):
    """A value, and how far it can be trusted."""

    value: Any
    basis: Basis
    why: str


class PresetFile(_Record, frozen=True):
    title: str
    inherits: str | None = None
    cards: tuple[str, ...] = ()
    """Names from devices.toml."""
    targets: tuple[str, ...] = ()
    """Prefixes of the gfx targets that it is the fallback for."""
    compiles_for: tuple[str, ...] = ()
    """The targets that `kernels compile` holds it to."""
    values: dict[str, Entry] = {}


@cache
def preset_files() -> dict[str, PresetFile]:
    folder = files("redkiln.presets").joinpath("cards")
    return {
        file.name.removesuffix(".toml"): msgspec.toml.decode(file.read_bytes(), type=PresetFile)
        for file in sorted(folder.iterdir(), key=lambda file: file.name)
        if file.name.endswith(".toml")
    }


def preset_entries(name: str) -> dict[str, Entry]:
    file = preset_files()[name]
    return (preset_entries(file.inherits) if file.inherits else {}) | file.values


def load_preset(name: str) -> Preset:
    values = {key: entry.value for key, entry in preset_entries(name).items()}
    return msgspec.convert({"name": name, **values}, Preset).with_load_switches()


def match_preset(card_name: str, gfx: str | None) -> str:
    """The card's own preset, else its family's, else the generic one."""
    plain_name = card_name.partition(" (")[0]
    ranked = [(100, name) for name, file in preset_files().items() if plain_name in file.cards]
    ranked += [
        (len(target), name)
        for name, file in preset_files().items()
        for target in file.targets
        if (gfx or "").startswith(target)
    ]
    return max(ranked, default=(0, "generic"))[1]

"""The parts of a model with hyper-connections, which keeps several residual streams."""

from dataclasses import dataclass

NGRAM_TABLE = "per_layer_token_embd.weight"


@dataclass(frozen=True)
class StreamMixer:
    """Makes a block's input from the streams, and says how much of its result each stream takes."""

    name: str
    streams: int
    rank: int
    injects: bool = True
    """The last one has no block after it."""

    def scratch_per_token(self, hidden: int) -> int:
        return 4 * self.streams * hidden + 6 * self.rank + 4 * self.streams

    def tensors(self, hidden: int) -> dict[str, tuple[int, ...]]:
        width = self.streams * hidden
        shapes = {"norm": (width,), "down": (self.rank, width), "up": (width, self.rank)}
        shapes |= {"inject": (self.streams, width)} if self.injects else {}
        return {f"{self.name}_{name}.weight": shape for name, shape in shapes.items()}


@dataclass(frozen=True)
class NgramEmbedding:
    """Adds to the streams what a table holds for the n-grams that end in a token. Each head hashes one to a row."""

    streams: int
    hidden: int
    multipliers: tuple[int, ...]
    """For the token and for each one before it."""
    offsets: tuple[int, ...]
    """Each head's first row. The heads of the 2-grams come first."""
    moduli: tuple[int, ...]
    rows: int
    end_token: int
    taps: int

    @property
    def size(self) -> int:
        """The longest n-gram, and the convolution's dilation."""
        return len(self.multipliers)

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.size

    @property
    def signal(self) -> int:
        """The floats that the convolution keeps of a token."""
        return self.hidden + 2 * self.streams

    @property
    def state_size(self) -> int:
        return self.reach * self.signal

    @property
    def table_shape(self) -> tuple[int, int]:
        return self.rows, self.hidden // len(self.offsets)

    def scratch_per_token(self, hidden: int) -> int:
        # The signals that it reaches back to take less than 32 tokens' more.
        return (12 + 2 * self.streams) * hidden + 8 * self.signal + 8

    def tensors(self, hidden: int) -> dict[str, tuple[int, ...]]:
        width = self.streams * hidden
        shapes: dict[str, tuple[int, ...]] = {"key": (width, hidden), "value": (hidden, hidden)}
        shapes |= {"conv1d": (width, self.taps), "norm_key": (width,), "norm_query": (width,), "norm_conv": (width,)}
        return {f"ple_{name}.weight": shape for name, shape in shapes.items()}

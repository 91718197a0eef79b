"""The settings of a load: where a model runs, in how much memory, and with which kernels."""

from typing import Annotated, Literal

from msgspec import Meta, field

from redkiln.engine.settings.declaration import About, ByteCount, Count, EngineName, Share
from redkiln.engine.settings.sampling import Sampling

_Layers = Annotated[int, Meta(ge=0, le=2**16)]


class Settings(Sampling, frozen=True, kw_only=True):
    """A load's settings, flat beside the sampling that its requests start from, as the config file has them.

    None, written `auto`, leaves a value to the card's preset, the model and the machine.
    """

    engine: Annotated[
        EngineName | None,
        About(
            "Where a model runs",
            "Our Triton kernels, or llama.cpp.",
            auto="the faster one for this model on this card",
            shared=True,
            moves_layers=True,
            see="engines.md#which-engine-runs",
        ),
    ] = None
    runtime: Annotated[
        str | None,
        About(
            "Where a model runs",
            "`vulkan`, `rocm`, `hip`, or `app` for redkiln's own environment.",
            auto="the fastest",
            shared=True,
            moves_layers=True,
        ),
    ] = None
    gpu: Annotated[
        str | None,
        About(
            "Where a model runs",
            "A number from the doctor, a PCI address, part of a name, or `none` for the CPU. `vulkan:N` names a "
            "Vulkan device that the doctor does not list. `0,1` splits a model over two cards.",
            auto="the discrete card with most memory",
        ),
    ] = None
    remote: Annotated[
        tuple[str, ...],
        About(
            "Where a model runs",
            "Other PCs that run `redkiln share`, each as `HOST:PORT`, with commas between. The model is split over "
            "them and this PC's card.",
            see="split.md#several-pcs",
        ),
    ] = ()
    preset: Annotated[
        str | None,
        About(
            "Where a model runs",
            "The card's starting values, by name.",
            auto="the one for your card",
            shared=True,
            moves_layers=True,
            see="gpu.md#presets",
        ),
    ] = None
    profile: Annotated[
        bool, About("Where a model runs", "`off` leaves out what the tuner adopted.", see="tuning.md#profiles")
    ] = True
    context: Annotated[
        Annotated[int, Meta(ge=16, le=2**24)] | None,
        About(
            "Memory",
            "How many tokens a chat can hold. More takes more memory.",
            auto="what fits",
            see="gpu.md#the-memory-plan",
        ),
    ] = None
    prefill_chunk: Annotated[
        Count | None,
        About(
            "Speed",
            "How many tokens of a prompt are read at once. A stop waits for the chunk.",
            auto="the preset's",
            live=True,
            shared=True,
            moves_layers=True,
        ),
    ] = None
    kv_type: Annotated[
        Literal["f16", "bf16", "f32", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"],
        About(
            "Memory",
            "The KV cache's format. `q8_0` halves its memory at a small cost in accuracy. The Triton engine takes "
            "`f16` and `q8_0`.",
            live=True,
            shared=True,
            moves_layers=True,
        ),
    ] = "f16"
    flash_attention: Annotated[
        bool | None,
        About(
            "Speed",
            "Attention in one pass. Only llama.cpp can turn it off.",
            auto="the preset's",
            live=True,
            shared=True,
            moves_layers=True,
        ),
    ] = None
    vram_budget: Annotated[
        ByteCount | None,
        About("Memory", "The most VRAM that a load may plan on, such as `12GiB`.", auto="what is free"),
    ] = None
    ram_budget: Annotated[
        ByteCount | None, About("Memory", "The most RAM that a load may plan on, such as `24GiB`.", auto="what is free")
    ] = None
    checkpoint_budget: Annotated[
        ByteCount,
        About(
            "Memory",
            "RAM for the checkpoints of a recurrent state or a sliding window, which spare the model reading a chat "
            "again.",
            see="engines.md#checkpoints",
        ),
    ] = 2**30
    cache_ram: Annotated[
        ByteCount | None,
        About(
            "Memory",
            "RAM for the conversations that stay cached while another is in use, so that going back to one does not "
            "read it again.",
            auto="a third of the free RAM, up to 8 GiB",
            see="engines.md#cached-conversations",
        ),
    ] = None
    memory_check: Annotated[
        bool, About("Memory", "`off` loads a model that the memory plan would refuse. That can freeze the PC.")
    ] = True
    threads: Annotated[
        Annotated[int, Meta(ge=1, le=512)] | None,
        About(
            "Where a model runs",
            "How many CPU threads compute.",
            auto="the physical cores, within the affinity mask and any cgroup quota",
            live=True,
            shared=True,
        ),
    ] = None
    gpu_layers: Annotated[
        _Layers | None,
        About(
            "Where a model runs",
            "How many layers go on the GPU. The output counts as one.",
            auto="as many as fit",
            engine="llamacpp",
            shared=True,
            moves_layers=True,
        ),
    ] = None
    load_mode: Annotated[
        Literal["none", "mmap"] | None,
        About(
            "Speed",
            "`none` reads the model's file, and `mmap` maps it.",
            auto="llama.cpp's choice",
            engine="llamacpp",
            shared=True,
        ),
    ] = None
    cpu_expert_layers: Annotated[
        _Layers | None,
        About(
            "Experts outside VRAM",
            "How many layers keep their experts in RAM.",
            auto="the fewest that fit",
            engine="llamacpp",
            shared=True,
        ),
    ] = None
    expert_offload: Annotated[
        Literal["layers", "cache"] | None,
        About(
            "Experts outside VRAM",
            "`layers` computes the experts in RAM on the CPU, and `cache` fetches them.",
            auto="`layers`",
            engine="llamacpp",
            shared=True,
        ),
    ] = None
    expert_cache: Annotated[
        ByteCount | None,
        About(
            "Experts outside VRAM",
            "VRAM for a cache of an MoE model's most used experts, such as `8GiB`.",
            auto="what is left, if the model does not fit",
            shared=True,
            see="experts.md",
        ),
    ] = None
    expert_cpu_share: Annotated[
        Share | None,
        About(
            "Experts outside VRAM",
            "The share of the expert cache's misses that the CPU computes.",
            auto="0",
            engine="llamacpp",
            shared=True,
        ),
    ] = None
    expert_prefetch: Annotated[
        Annotated[int, Meta(ge=0, le=16)] | None,
        About(
            "Experts outside VRAM",
            "While a layer computes, fetches up to so many missing experts that the next layer is likely to choose.",
            auto="0",
            engine="triton",
            shared=True,
            see="experts.md#fetching-ahead",
        ),
    ] = None
    tail_skip: Annotated[
        Share | None,
        About(
            "Experts outside VRAM",
            "Leaves out light experts that miss the cache, up to this share of a token's weight. It changes answers, "
            "so grade it first.",
            auto="0",
            engine="triton",
            live=True,
            shared=True,
        ),
    ] = None
    vision: Annotated[
        bool | None,
        About(
            "Images",
            "`on` loads the model on llama.cpp, ready for images. `off` refuses images.",
            auto="from the first image on",
            moves_layers=True,
            see="images.md",
        ),
    ] = None
    projector: Annotated[
        str | None,
        About(
            "Images",
            "The file with which a model reads images.",
            auto="the `mmproj` file that came with the model",
            see="images.md#the-projector",
        ),
    ] = None
    image_tokens: Annotated[
        int,
        Meta(ge=64, le=2**14),
        About(
            "Images",
            "A model that reads images of any size gets them scaled down to this many tokens. More shows finer detail, "
            "and takes more memory.",
        ),
    ] = 2048
    speculation: Annotated[
        Literal["off", "lookup", "mtp", "model"] | None,
        About(
            "Speed",
            "Checks several guessed tokens in one step. `lookup` guesses from earlier text, `mtp` with the "
            "model's own draft layer, and `model` with `draft_model`.",
            auto="a drafter if there is one and it fits, or else `lookup`",
            shared=True,
            see="speculation.md",
        ),
    ] = None
    draft_tokens: Annotated[
        int, Meta(ge=1, le=7), About("Speed", "The most tokens that speculation guesses at once.", shared=True)
    ] = 3
    draft_model: Annotated[
        str | None,
        About(
            "Speed",
            "What drafts for the model: a smaller model with the same vocabulary, or a draft head's file.",
            auto="an `mtp-*.gguf` beside the model's file",
            see="speculation.md#drafts-from-another-file",
        ),
    ] = None
    graph: Annotated[
        bool | None,
        About(
            "Speed",
            "Replays a step or a short prompt as a graph.",
            auto="`on`",
            engine="triton",
            live=True,
            shared=True,
        ),
    ] = None
    prefill_gemm: Annotated[
        Literal["triton", "vendor"] | None,
        About(
            "Speed",
            "The matrix product that reads a prompt. `triton` dequantises in registers, and `vendor` into scratch for "
            "rocBLAS or cuBLAS. Short prompts always take `triton`.",
            auto="the preset's",
            engine="triton",
            live=True,
            shared=True,
        ),
    ] = None
    prefill_attention: Annotated[
        Literal["triton", "vendor"] | None,
        About(
            "Speed",
            "The attention that reads a prompt. `vendor` is torch's, which takes no sliding window, sinks or `q8_0` "
            "cache. Short prompts always take `triton`.",
            auto="the preset's",
            engine="triton",
            live=True,
            shared=True,
        ),
    ] = None
    wide_loads: Annotated[
        bool | None,
        About(
            "Speed",
            "Loads twice as much at once from a matrix that exceeds L2.",
            auto="the preset's",
            engine="triton",
            live=True,
            shared=True,
        ),
    ] = None
    stagger: Annotated[
        bool | None,
        About(
            "Speed",
            "Starts each of a kernel's programs at its own column, where rows lie a multiple of 4,096 bytes apart and "
            "would share memory channels.",
            auto="the preset's",
            engine="triton",
            live=True,
            shared=True,
        ),
    ] = None
    persistent_kernel: Annotated[
        bool | None,
        About(
            "Speed",
            "Runs a dense feed-forward's decode in one launch. Its waits are bounded, and a time-out ends the reply "
            "with an error.",
            auto="`off`",
            engine="triton",
            live=True,
            shared=True,
        ),
    ] = None
    tiles: Annotated[
        dict[str, str],
        About(
            "Kernel tiles",
            "A kernel's block sizes, which the tuner tries for you.",
            auto="the preset's",
            engine="triton",
            live=True,
            shared=True,
        ),
    ] = field(default_factory=dict)
    env: Annotated[
        dict[str, str],
        About(
            "Start-up variables",
            "An environment variable for the engine's process. `unset` removes it.",
            auto="as in your shell",
            shared=True,
        ),
    ] = field(default_factory=dict)

    @property
    def step_tokens(self) -> int:
        """The most that one decode step runs. `auto` promises no draft until a load has settled it."""
        return 1 if self.speculation in (None, "off") else 1 + self.draft_tokens

    @property
    def is_split(self) -> bool:
        """Over several cards, or other PCs."""
        return bool(self.remote) or "," in (self.gpu or "")

    @property
    def has_drafter(self) -> bool:
        """Of the settings that took effect: whether a draft layer or a draft model is loaded."""
        return self.speculation in ("mtp", "model")

    @property
    def offloads_experts(self) -> bool:
        """Of the settings that took effect: whether some experts are outside VRAM."""
        return bool(self.cpu_expert_layers or self.expert_cache)

    def sampling(self) -> Sampling:
        return Sampling(**{key: getattr(self, key) for key in Sampling.__struct_fields__})

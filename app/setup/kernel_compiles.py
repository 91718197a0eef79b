"""Compiling the presets' kernels for AMD targets, which needs no card: what to compile, and the workers for it."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

from msgspec.structs import replace

from redkiln.engine.api.events import Event, Progress
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.convert.shapes import parse_shape
from redkiln.engine.hardware.cpu import usable_cores
from redkiln.engine.hardware.placement import place
from redkiln.engine.models.reading import FORMATS
from redkiln.engine.runtimes.routes import start_worker, triton_runtime
from redkiln.engine.settings import Overrides, parse_settings
from redkiln.engine.worker.messages import CompileKernels
from redkiln.presets.preset import preset_files

_QUICK_MIX = (0, 1, 0, 1, 1, 0, 2, 2, 3)
"""Which of four formats a dense model's matrices take. Those of one shape share theirs, and so their kernels."""
_IN_EACH_FORMAT = ("qwen3-8b", "qwen3-30b-a3b")
_OTHER_SHAPES = {
    "qwen35-35b-a3b": ("rx7900xtx", "f16"),
    "flash-next": (None, "f16"),
    "gpt-oss-20b": ("rx9000", "q8_0"),
    "gemma3-12b": (None, "q8_0"),
    "gemma4-26b-a4b": ("radeon8060s", "f16"),
    "gemma4-e4b": (None, "q8_0"),
    "glm-4.7-flash": ("rx9000-9060xt", "f16"),
    "granite-1b-a400m": (None, "f16"),
    "mistral3-14b": (None, "f16"),
    "qwen3next-80b-a3b": (None, "f16"),
}
"""With the preset that a quick run takes, and a kind of cache."""
_QUICK_DRAFTS = {("qwen3-8b", "rx9000"): 3, ("qwen35-35b-a3b", "rx7900xtx"): 1}
"""With a draft, a compile takes in expert tiers and the persistent kernel too."""
_MOST_COMPILERS = 8  # each holds a torch of its own


def plan_compiles(
    targets: Sequence[str], formats: Sequence[str], quick: bool, overrides: Overrides, shapes: Sequence[str] = ()
) -> list[CompileKernels]:
    """Each preset for its own targets: two shapes in each format, and the others in their own.

    `quick` mixes the formats within one dense model a preset, and takes the other kinds of layer on one preset each.
    """
    shapes = [parse_shape(shape)[0] for shape in shapes]
    is_narrowed = bool(shapes or formats)
    known = sorted({target for file in preset_files().values() for target in file.compiles_for})
    for unknown in set(targets) - set(known):
        raise RedkilnError(f"No preset is compiled for {unknown!r}.", f"Use one of: {', '.join(known)}.")
    formats = [name.upper() for name in formats] or FORMATS
    for unknown in set(formats) - set(FORMATS):
        raise RedkilnError(f"The kernels have no format {unknown!r}.", f"Use one of: {', '.join(FORMATS)}.")
    settings = parse_settings(overrides)
    if settings.preset:
        pairs = [
            (place(settings).preset.name, target) for target in targets or preset_files()[settings.preset].compiles_for
        ]
    else:
        pairs = [
            (name, target)
            for name, file in preset_files().items()
            for target in file.compiles_for
            if target in (targets or known)
        ]
    jobs = []
    for index, (preset, target) in enumerate(pairs):
        mixed = tuple(formats[(index * len(formats) // len(pairs) + slot) % len(formats)] for slot in _QUICK_MIX)
        for shape in shapes or _IN_EACH_FORMAT[: 1 if quick else None]:
            mixes = [mixed] if quick else [(name,) for name in formats]
            jobs += [CompileKernels(preset, target, shape, mix, overrides) for mix in mixes]
        for shape, (quick_preset, kv_type) in () if is_narrowed else _OTHER_SHAPES.items():
            if not quick or preset == quick_preset:
                jobs.insert(0, CompileKernels(preset, target, shape, (), {"kv_type": kv_type} | overrides))
    return jobs if is_narrowed else [_with_draft(job, quick) for job in jobs]


def _with_draft(job: CompileKernels, quick: bool) -> CompileKernels:
    tokens = _QUICK_DRAFTS.get((job.shape, job.preset)) if quick else parse_settings().draft_tokens
    return replace(job, settings={"speculation": "lookup", "draft_tokens": tokens} | job.settings) if tokens else job


def compile_kernels(jobs: Sequence[CompileKernels], overrides: Overrides) -> Iterator[Event]:
    """Yield progress and each `CompiledKernel`, from a worker on every core."""
    runtime = triton_runtime(parse_settings(overrides), None)
    workers = [start_worker(runtime, None, None) for _ in range(min(usable_cores(), len(jobs), _MOST_COMPILERS))]
    idle: SimpleQueue[int] = SimpleQueue()
    for index in range(len(workers)):
        idle.put(index)

    def compile_one(job: CompileKernels) -> list[Event]:
        index = idle.get()
        try:
            return list(workers[index].run(job))
        finally:
            idle.put(index)

    pool = ThreadPoolExecutor(len(workers) or 1)
    try:
        yield Progress("Compiling", 0, len(jobs))
        for done, events in enumerate(pool.map(compile_one, jobs), start=1):
            yield from events
            yield Progress("Compiling", done, len(jobs))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.close()

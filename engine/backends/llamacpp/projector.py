"""A vision projector, through llama.cpp's mtmd: it cuts an image into tiles, and turns each into the model's input."""

import ctypes
import hashlib
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from importlib import import_module
from typing import Any

from redkiln.engine.api.errors import NoVision
from redkiln.engine.api.images import dimensions, rgb_bytes
from redkiln.engine.api.messages import MOST_IMAGES, Image
from redkiln.engine.backends.llamacpp.context import Context
from redkiln.engine.backends.llamacpp.devices import Device
from redkiln.engine.backends.llamacpp.library import SEQUENCE, llama, log
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.gguf.header import Header
from redkiln.engine.gguf.projectors import projector_type

_Size = tuple[int, int]
_Chunk = tuple[int] | int
"""A token of text, or a tile's length."""
_NUMBERS_IMAGES = ("hunyuanvl", "minicpmv4_6", "minicpmv4_7", "minicpm_ocr_1_0")
_OTHER_FILE = "Get the mmproj file that was made for this model."
_SMALLEST_SIDE = 32
_MOST_PIXELS = 4096**2
"""No model reads more, and mtmd would hold several copies of them."""


@dataclass(frozen=True)
class Tile:
    id: int
    length: int
    projector: "Projector"
    image: Image
    size: _Size
    index: int
    """The image's in its prompt, for a model that numbers them."""
    chunk: int
    """Its own, among that image's chunks."""


@cache
def mtmd() -> Any:
    try:
        library: Any = import_module("llama_cpp.mtmd_cpp")
    except (OSError, RuntimeError, AttributeError) as error:
        raise NoVision("This build of llama.cpp cannot read images.", "Run `redkiln setup --update`.") from error
    library.mtmd_helper_log_set(log.callback, None)
    return library


class Projector:
    """Its file is read when the first image comes."""

    def __init__(self, header: Header, model: Any, device: Device | None, most_tokens: int) -> None:
        self._path, self._model, self._device, self._most_tokens = header.path, model, device, most_tokens
        self._numbers_images = projector_type(header) in _NUMBERS_IMAGES
        self._threads = self._chunk = 1
        self._shape = lru_cache(2 * MOST_IMAGES)(self._measured_shape)
        self._prepared: tuple[tuple[Image, _Size, int], list[tuple[_Chunk, Any]]] | None = None
        self._preparation = ExitStack()

    @cached_property
    def handle(self) -> Any:
        parameters = mtmd().mtmd_context_params_default()
        parameters.use_gpu, parameters.device = bool(self._device), self._device and self._device.handle
        parameters.n_threads, parameters.print_timings = self._threads, False
        parameters.warmup = False  # it would reserve scratch for a larger image than the plan allows
        log.clear()
        if handle := mtmd().mtmd_init_from_file(os.fsencode(self._path), self._model, parameters):
            return handle
        failure = log.failure(f"load the projector {self._path.name}")
        raise NoVision(failure.cause, _OTHER_FILE)

    def adjust(self, threads: int, chunk: int) -> None:
        if (threads, chunk) != (self._threads, self._chunk):
            self.close()
            self._threads, self._chunk = threads, chunk

    def close(self) -> None:
        self._release_pixels()
        self._shape.cache_clear()
        if handle := self.__dict__.pop("handle", None):
            mtmd().mtmd_free(handle)

    def lay_out(self, image: Image, index: int) -> list[int | Tile]:
        """No pixel is decoded for this."""
        size, chunks = self._shape(dimensions(image), number := index * self._numbers_images)
        digest, pieces = hashlib.sha256(image.data).digest(), list[int | Tile]()
        for at, chunk in enumerate(chunks):
            if isinstance(chunk, int):
                identity = hashlib.sha256(digest + repr((size, index, at)).encode()).digest()
                pieces.append(Tile(-1 - int.from_bytes(identity[:16]), chunk, self, image, size, number, at))
            else:
                pieces += chunk
        return pieces

    def read(self, tile: Tile, context: Context, start: int) -> None:
        """Encode it, and append it to the `start` tokens that the cache holds."""
        library, chunks = mtmd(), self._with_pixels(tile)
        chunk, position, end = chunks[tile.chunk][1], context.positions.of(start), llama.llama_pos()
        log.clear()
        no_callback = library.mtmd_helper_post_decode_callback()
        if library.mtmd_encode_chunk(self.handle, chunk) or library.mtmd_helper_decode_image_chunk(
            *(self.handle, context.handle, chunk, library.mtmd_get_output_embd(self.handle)),
            *(position, SEQUENCE, context.chunk, ctypes.byref(end), no_callback, None),
        ):
            raise log.failure("read an image", "If memory ran out, scale images down with --set image_tokens=N.")
        context.synchronize()
        context.positions = context.positions.going_on_at(start + tile.length, end.value)
        if context.draft_layer:
            context.draft_layer.pass_over(position, end.value)
        if not any(isinstance(later, int) for later, _ in chunks[tile.chunk + 1 :]):
            self._release_pixels()

    def _measured_shape(self, given: _Size, index: int) -> tuple[_Size, list[_Chunk]]:
        """The size to scale an image to, and its chunks."""
        # Where a tile's tokens all attend to one another, they have to be in one batch.
        batch = self._chunk if mtmd().mtmd_decode_use_non_causal(self.handle, None) else math.inf
        limit, scale = min(self._most_tokens, batch), min(math.sqrt(_MOST_PIXELS / math.prod(given)), 1)
        tried: dict[int, tuple[_Size, list[_Chunk]]] = {}
        while True:
            size = max(round(given[0] * scale), 2), max(round(given[1] * scale), 2)
            with self._chunks(size, None, index) as found:
                chunks = [chunk for chunk, _ in found]
            tried.setdefault(longest := max(chunk for chunk in chunks if isinstance(chunk, int)), (size, chunks))
            if longest <= limit or max(size) <= _SMALLEST_SIDE:  # a model may have one size for all images
                break
            scale *= min(math.sqrt(limit / longest), 0.95)
        if (fewest := min(tried)) > batch:
            cause = f"This model reads an image's {fewest:,} tokens at once, and prefill_chunk is {self._chunk:,}."
            raise RedkilnError(cause, "Raise it with --set prefill_chunk=N.")
        return tried[fewest]

    def _with_pixels(self, tile: Tile) -> list[tuple[_Chunk, Any]]:
        if not self._prepared or self._prepared[0] != (tile.image, tile.size, tile.index):
            self._release_pixels()
            chunks = self._chunks(tile.size, rgb_bytes(tile.image, *tile.size), tile.index)
            self._prepared = (tile.image, tile.size, tile.index), self._preparation.enter_context(chunks)
        return self._prepared[1]

    def _release_pixels(self) -> None:
        self._prepared = None
        self._preparation.close()

    @contextmanager
    def _chunks(self, size: _Size, pixels: bytes | None, index: int) -> Iterator[list[tuple[_Chunk, Any]]]:
        """Each with mtmd's own. To get its number, the image is laid out after `index` empty ones."""
        earlier = [((_SMALLEST_SIDE, _SMALLEST_SIDE), None)] * index
        with self._tokenised(earlier) as before, self._tokenised([*earlier, (size, pixels)]) as chunks:
            yield chunks[len(before) :]

    @contextmanager
    def _tokenised(self, images: Sequence[tuple[_Size, bytes | None]]) -> Iterator[list[tuple[_Chunk, Any]]]:
        library, parts = mtmd(), []
        with ExitStack() as stack:
            for size, pixels in images:
                data = ctypes.cast(ctypes.c_char_p(pixels), ctypes.POINTER(ctypes.c_uint8))
                bitmap = library.mtmd_bitmap_init(*size, data)
                stack.callback(library.mtmd_bitmap_free, bitmap)
                parts.append(ctypes.pointer(library.mtmd_input_part(None, bitmap)))
            stack.callback(library.mtmd_input_chunks_free, chunks := library.mtmd_input_chunks_init())
            array = (ctypes.POINTER(library.mtmd_input_part) * len(parts))(*parts)
            log.clear()
            if parts and library.mtmd_tokenize_from_parts(self.handle, chunks, array, len(parts), False):
                raise log.failure("prepare an image", "Try it in another size.")
            own = (library.mtmd_input_chunks_get(chunks, at) for at in range(library.mtmd_input_chunks_size(chunks)))
            yield [(piece, chunk) for chunk in own for piece in _pieces(chunk)]


def _pieces(chunk: Any) -> list[_Chunk]:
    count = ctypes.c_size_t()
    if tokens := mtmd().mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count)):
        if min(text := tokens[: count.value]) < 0:
            raise NoVision("The model lacks the tokens that its projector puts around an image.", _OTHER_FILE)
        return [(token,) for token in text]
    return [mtmd().mtmd_input_chunk_get_n_tokens(chunk)]

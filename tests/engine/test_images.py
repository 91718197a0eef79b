"""Images in prompts: the logits are those of llama.cpp's own way, whatever was cached, parked or drafted before."""

import ctypes
import io
import threading
from contextlib import closing

import numpy as np
import PIL.Image
import pytest

from redkiln.engine.api.events import ignore_progress
from redkiln.engine.api.images import checked_image, dimensions, rgb_bytes
from redkiln.engine.api.messages import Image, Message, Request
from redkiln.engine.backends.llamacpp.library import llama
from redkiln.engine.backends.llamacpp.projector import mtmd
from redkiln.engine.backends.llamacpp.tokenizer import Tokenizer
from redkiln.engine.backends.opening import open_model
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.generation.scheduler import Scheduler
from redkiln.engine.generation.speculation import Lookup
from redkiln.engine.gguf.metadata import CHATML
from redkiln.engine.settings import Sampling
from redkiln.engine.text.prompt import PromptBuilder
from redkiln.engine.text.template import ChatTemplate
from redkiln.engine.text.window import Fitted
from redkiln.engine.worker.replies import Replies
from support.vision import png, write_tiny_vision

RED, BLUE = png("red", (96, 64)), png("blue", (96, 64))
GREEDY = Sampling(temperature=0, max_tokens=6, repetition_penalty=1.1, seed=1)


class Reader:
    def __init__(self, path, **settings):
        settings |= {"gpu": "none", "threads": 1, "vision": True, "projector": f"{path.parent}/mmproj-{path.name}"}
        self.model, tokenizer = open_model(path, {"context": 1024} | settings, ignore_progress), Tokenizer(path)
        self.prompts = PromptBuilder(tokenizer)
        self.prompts.vision = self.model.vision
        self.replies, self.tiles_read = Replies(Scheduler(self.model), tokenizer, self.prompts), 0
        read = self.model.vision.read

        def counted(*arguments):
            self.tiles_read += 1
            read(*arguments)

        self.model.vision.read = counted

    def close(self):
        self.model.close()

    def reply(self, *turns, **options):
        """Its events, and the logprobs of each of its tokens and their rivals."""
        events, self.tiles_read = [], 0
        self.replies.chat(Request(turns, GREEDY, logprobs=5, **options), events.append, threading.Event())
        drawn = [one for event in events for one in getattr(event, "logprobs", ())]
        return events, np.array([[rival.logprob for rival in one.top] for one in drawn]), [one.token for one in drawn]

    def as_llamacpp_reads(self, turns, reply):
        """The same logprobs from mtmd's own tokenising and evaluating of the whole prompt, in an empty cache."""
        library, context, handle = mtmd(), self.model.runner.context, self.model.vision.handle
        self.model.cache.truncate(0, 0, None)
        marked = [
            {
                "role": turn.role,
                "content": "".join(one if isinstance(one, str) else "<__media__>" for one in turn.parts),
            }
            for turn in turns
        ]
        text = ChatTemplate(CHATML, "", "").render(marked).encode()
        pictures = [PIL.Image.open(io.BytesIO(image.data)) for turn in turns for image in turn.images]
        bitmaps = [
            library.mtmd_bitmap_init(*one.size, np.ctypeslib.as_ctypes(np.array(one).ravel())) for one in pictures
        ]
        chunks, end = library.mtmd_input_chunks_init(), llama.llama_pos()
        prompt = library.mtmd_input_text(text, len(text), True, True)
        assert not library.mtmd_tokenize(
            handle, chunks, prompt, (ctypes.c_void_p * len(bitmaps))(*bitmaps), len(bitmaps)
        )
        assert not library.mtmd_helper_eval_chunks(handle, context.handle, chunks, 0, 0, context.chunk, True, end)
        rows, draft_layer, context.draft_layer = [], context.draft_layer, None
        for position, token in enumerate(reply, end.value):
            logits = context.logits_at(-1).astype(np.float64)
            rows.append(np.sort(logits - np.logaddexp.reduce(logits))[:-6:-1])
            context.decode(position, [token])
        context.draft_layer = draft_layer
        return np.array(rows), library.mtmd_helper_get_n_tokens(chunks)


def user(*parts):
    return Message("user", parts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "projector", "speculation"),
    [
        ("llama", "idefics3", "model"),
        ("gemma3", "gemma3", "lookup"),
        ("qwen35", "qwen2vl_merger", "off"),
        ("qwen35", "qwen2vl_merger", "mtp"),
    ],
)
def test_an_image_is_read_once_and_never_taken_for_another(tmp_path, architecture, projector, speculation):
    path = write_tiny_vision(tmp_path, architecture, projector, has_draft_layer=speculation == "mtp")
    settings = {"speculation": speculation} | ({"draft_model": str(path)} if speculation == "model" else {})
    first, answer = user(RED, "What is it?"), Message("assistant", "A sun.")
    follow_up = (first, answer, user("And its colour?"))
    chats = [
        ((first,), True),
        (follow_up, False),
        ((user(BLUE, "What is it?"),), True),
        ((*follow_up, answer, user("Sure?")), False),  # from RAM
        ((user(RED, "Which colour?"),), False),
        ((*follow_up, answer, user("Compare ", BLUE, BLUE, " with it.")), True),
        (follow_up, False),
    ]
    with closing(Reader(path, **settings)) as reader:
        replies = []
        for turns, is_new in chats:
            replies.append(reader.reply(*turns))
            assert bool(reader.tiles_read) == is_new, turns
        for (turns, _), (events, found, tokens) in zip(chats, replies, strict=True):
            expected, prompt_tokens = reader.as_llamacpp_reads(turns, tokens)
            assert events[-1].prompt_tokens == prompt_tokens and len(tokens) > 1
            np.testing.assert_allclose(found, expected, atol=5e-3, err_msg=repr([len(turn.parts) for turn in turns]))
        assert np.abs(replies[0][1][0] - replies[2][1][0]).max() > 0.02
        if speculation in ("mtp", "model"):
            assert any(events[-1].draft_acceptance is not None for events, *_ in replies)


def test_large_images_are_scaled_and_old_ones_dropped(tmp_path):
    path = write_tiny_vision(tmp_path, "qwen35", "qwen2vl_merger")
    turns = [
        one
        for colour in ("red", "blue", "green")
        for one in (user(png(colour, (900, 600)), "?"), Message("assistant", "!"))
    ]
    with closing(Reader(path, context=256, image_tokens=100)) as reader:
        [tile] = reader.prompts.build(turns[:1]).tiles.values()
        assert 80 <= tile.length <= 100
        events, *_ = reader.reply(*turns[:-1], dropped_turns=0)
        assert isinstance(events[0], Fitted) and events[0].dropped_turns == 4 and reader.tiles_read == 1
        sequence = reader.model.resident
        start = sequence.tokens.index(min(sequence.tokens))
        assert sequence.rewind(start + 5) <= start
        for size in ((1, 1), (4000, 1), (1, 4000)):
            assert reader.reply(user(png("red", size), "?"))[2]
        with pytest.raises(RedkilnError, match="damaged"):
            reader.reply(user(Image(RED.data[:-200]), "?"))
        assert reader.reply(user(RED, "?"))[2]


def test_a_rewind_never_cuts_a_tile(tmp_path):
    with closing(Reader(write_tiny_vision(tmp_path))) as reader:
        reader.reply(user(RED, "?"))
        sequence = reader.model.resident
        start = next(at for at, token in enumerate(sequence.tokens) if token < 0)
        assert sequence.rewind(start + 2) == start


def test_lookup_never_drafts_an_image():
    assert Lookup().draft([1, 2, -7, -7, 3, 1], 2, 2) == []
    assert Lookup().draft([-7, -7, 1, 2, 3, 4, 1], 2, 2) == [3, 4]


def saved(picture, file_format="PNG", **options):
    picture.save(file := io.BytesIO(), file_format, **options)
    return file.getvalue()


def test_an_image_looks_as_it_does_in_a_viewer():
    sideways, exif = PIL.Image.new("RGB", (32, 16), "red"), PIL.Image.Exif()
    sideways.paste("blue", (16, 0, 32, 16))
    exif[0x0112] = 6
    photo = checked_image(saved(sideways, "JPEG", exif=exif), "photo")
    assert dimensions(photo) == (16, 32)
    pixels = np.frombuffer(rgb_bytes(photo, 16, 32), np.uint8).reshape(32, 16, 3)
    assert (pixels[2, 8].argmax(), pixels[-2, 8].argmax()) == (0, 2)
    for picture, file_format, colour in (
        (PIL.Image.new("RGBA", (4, 4)), "WEBP", [255, 255, 255]),
        (PIL.Image.new("I;16", (4, 4), 128 * 257), "PNG", [128, 128, 128]),
        (PIL.Image.new("CMYK", (4, 4), (0, 0, 0, 255)), "JPEG", [0, 0, 0]),
        (PIL.Image.new("RGB", (4, 4), "blue"), "GIF", [0, 0, 255]),
    ):
        assert list(rgb_bytes(checked_image(saved(picture, file_format), "x"), 1, 1)) == colour


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (lambda: b"", "not a PNG"),
        (lambda: saved(PIL.Image.new("L", (4, 4)), "TIFF"), "not a PNG"),
        (lambda: RED.data[:-200], "damaged"),
        (lambda: RED.data + bytes(20 * 2**20), "limit for an image is 20 MiB"),
        (lambda: saved(PIL.Image.new("1", (9000, 9000))), "9,000 by 9,000"),
        (lambda: saved(PIL.Image.new("1", (20_000, 1))), "16,384 a side"),
    ],
)
def test_what_is_no_usable_image_is_named(data, cause):
    with pytest.raises(RedkilnError, match=f"a.png .*{cause}"):
        checked_image(data(), "a.png")

"""Tiny models with random projectors, and images for them."""

import io
import subprocess
import sys

import gguf
import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont
from filelock import FileLock

from redkiln.engine.api.messages import Image
from redkiln.engine.gguf.writing import PlannedTensor, write_gguf
from support.llamacpp_source import BUILD, llamacpp_source
from support.models import rewrite, write_tiny

WIDTH, PATCH, MODEL_WIDTH = 32, 8, 256
PROJECTORS = {
    "idefics3": {"projector.scale_factor": 2, "preproc_image_size": 64},  # tiles of 4 tokens, with text between
    "gemma3": {"projector.scale_factor": 1},  # 16 tokens that all attend to one another
    "qwen2vl_merger": {},  # any size, at a token for 16 by 16 pixels, with M-RoPE
}


def png(colour, size=(64, 48), file_format="PNG", **options):
    """With a gradient in it, so that no two patches are alike."""
    picture = PIL.Image.blend(
        PIL.Image.new("RGB", size, colour), PIL.Image.radial_gradient("L").resize(size).convert("RGB"), 0.3
    )
    picture.save(file := io.BytesIO(), file_format, **options)
    return Image(file.getvalue())


def write_tiny_vision(folder, kind="llama", projector="idefics3", **changes):
    """Return the model's path. The projector lies beside it."""
    path = write_tiny(folder, kind, "F32", **changes)
    if projector == "idefics3":
        tokens = gguf.GGUFReader(path).fields["tokenizer.ggml.tokens"].contents()
        tokens[-3:] = "\n\n", "<fake_token_around_image>", "<global-img>"
        rewrite(path, {"tokenizer.ggml.tokens": tokens}).replace(path)
    write_projector(path.with_name(f"mmproj-{path.name}"), projector)
    return path


def write_projector(path, kind="idefics3", model_width=MODEL_WIDTH):
    sizes = {"projection_dim": model_width, "image_size": 32, "patch_size": PATCH, "embedding_length": WIDTH}
    sizes |= {"feed_forward_length": 2 * WIDTH, "block_count": 1, "attention.head_count": 2}
    sizes |= {"attention.layer_norm_epsilon": 1e-6, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    metadata = {"general.architecture": "clip", "general.type": "mmproj", "clip.has_vision_encoder": True}
    metadata |= {"clip.projector_type": kind, "clip.use_gelu": True}
    metadata |= {f"clip.vision.{key}": value for key, value in (sizes | PROJECTORS[kind]).items()}
    matrices = {f"v.blk.0.attn_{part}": (WIDTH, WIDTH) for part in ("q", "k", "v", "out")}
    matrices |= {"v.blk.0.ffn_up": (2 * WIDTH, WIDTH), "v.blk.0.ffn_down": (WIDTH, 2 * WIDTH)}
    matrices |= dict.fromkeys(("v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln"), (WIDTH,))
    shapes = {"v.patch_embd.weight": (WIDTH, 3, PATCH, PATCH)}
    if kind == "qwen2vl_merger":
        matrices |= {"mm.0": (4 * WIDTH, 4 * WIDTH), "mm.2": (model_width, 4 * WIDTH)}
        shapes["v.patch_embd.weight.1"] = shapes["v.patch_embd.weight"]
    else:
        shapes |= {"v.patch_embd.bias": (WIDTH,), "v.position_embd.weight": (16, WIDTH)}
    if kind == "gemma3":
        shapes |= {"mm.input_projection.weight": (WIDTH, model_width), "mm.soft_emb_norm.weight": (WIDTH,)}
    elif kind == "idefics3":
        shapes["mm.model.fc.weight"] = (model_width, 4 * WIDTH)
    for name, shape in matrices.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    rng = np.random.default_rng(0)
    values = {
        name: rng.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32) for name, shape in shapes.items()
    }
    write_gguf(
        path, metadata, [PlannedTensor(name, one.shape, "F32", one.copy) for name, one in values.items()], "", id
    )
    return path


def smolvlm():
    """SmolVLM-256M and its projector, written once into build/ by llama.cpp's converter. Return the model's path."""
    from huggingface_hub import snapshot_download

    folder, name = BUILD / "smolvlm", "SmolVLM-256M-Instruct-Q8_0.gguf"
    converter = llamacpp_source() / "convert_hf_to_gguf.py"
    with FileLock(BUILD / "smolvlm.lock"):
        for file, flags in ((name, []), (f"mmproj-{name}", ["--mmproj"])):
            if not (folder / file).exists():
                repo = "HuggingFaceTB/SmolVLM-256M-Instruct"
                source = snapshot_download(repo, local_dir=folder / "source", ignore_patterns="onnx/*")
                options = ["--outtype", "q8_0", "--outfile", folder / "new", *flags]
                subprocess.run([sys.executable, converter, source, *options], check=True)
                (folder / "new").rename(folder / file)
    return folder / name


def drawn(colour, word):
    """A circle and a word. Wide, since SmolVLM takes seconds for each square tile."""
    pen = PIL.ImageDraw.Draw(picture := PIL.Image.new("RGB", (800, 200), "white"))
    pen.ellipse((20, 20, 180, 180), colour)
    pen.text((260, 40), word, "black", PIL.ImageFont.load_default(110))
    picture.save(file := io.BytesIO(), "PNG")
    return Image(file.getvalue())

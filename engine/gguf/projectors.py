"""What the header of a vision projector says: the `mmproj` file with which a model reads images."""

from redkiln.engine.gguf.header import Header


def projector_type(header: Header) -> str:
    return str(header.metadata.get("clip.vision.projector_type") or header.metadata.get("clip.projector_type"))


def projector_mismatch(model: Header, projector: Header) -> str:
    """Why that model cannot read images with it, as far as headers tell; empty otherwise."""
    if projector.metadata.get("clip.has_vision_encoder") is not True:
        return "it is no vision projector"
    if projector_type(projector) == "deepseek4v":  # it pads an image by its place in the whole prompt
        return "redkiln cannot lay out DeepSeek 4's images"
    # Files from before llama.cpp's converter wrote projectors mean something else by this key.
    width = projector.metadata.get("clip.vision.projection_dim") if "general.type" in projector.metadata else None
    return "it was made for another model" if width and width != model.hyperparameter("embedding_length") else ""


def least_chunk(projector: Header) -> int:
    """In these models an image's tokens all attend to one another, so one chunk of a prompt has to hold them."""
    return 512 if projector_type(projector) in ("gemma3", "gemma4v", "gemma4uv", "sensenova_u1") else 1

"""Keeping the names of the user and the PC out of a record, which is made to be shared."""

import getpass
import os
import platform
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_COMMON_NAMES = {"root", "user", "admin", "localhost", "linux", "ubuntu", "debian", "fedora"}
# People and PCs are named after these too. Replacing one would misname a model, and give the name away.
_PUBLIC_WORDS = (
    *("llama", "ollama", "gemma", "qwen", "mistral", "mixtral", "ministral", "devstral", "deepseek", "granite", "phi"),
    *("falcon", "hermes", "kimi", "minimax", "nemotron", "olmo", "smollm", "glm", "gpt", "oss", "meta", "google"),
    *("tiny", "mini", "small", "medium", "large", "flash", "instruct", "chat", "coder", "base", "gguf", "model"),
    *("redkiln", "triton", "vulkan", "rocm", "mesa", "radv", "radeon", "amdgpu", "nvidia"),
)
_SECRET = re.compile(r"(?<=://)[^\s/@]+(?=@)|\bhf_[A-Za-z0-9]{20,}")


def without_private(text: str, public: Iterable[str] = ()) -> str:
    """A file's name, or a kernel's, can hold its owner's. A name that lies inside a `public` word stays."""
    text = without_secrets(text)
    words = "|".join(map(re.escape, sorted(filter(None, (*_PUBLIC_WORDS, *public)), key=len, reverse=True)))
    kept = [word.span(1) for word in re.finditer(f"(?=({words}))", text, re.IGNORECASE)]

    def replaced(name: re.Match[str]) -> str:
        return name[0] if any(start <= name.start() and name.end() <= end for start, end in kept) else "private"

    # A very short name would match inside any other word.
    names = sorted(_private_names(), key=len, reverse=True)
    patterns = [re.escape(name) if len(name) > 3 else rf"(?<![a-z]){re.escape(name)}(?![a-z])" for name in names]
    return re.sub("|".join(patterns), replaced, text, flags=re.IGNORECASE) if patterns else text


def without_secrets(text: str) -> str:
    """Without the Hub's token, and the user and password of any address."""
    token = os.environ.get("HF_TOKEN", "").strip()
    return _SECRET.sub("private", text.replace(token, "private") if len(token) > 3 else text)


def is_own_repo(repo_id: str) -> bool:
    """Its owner is named after the user, so it may not be public, and says who ran it."""
    owner = repo_id.partition("/")[0]
    is_named = any(re.search(rf"(?<![a-z]){re.escape(name)}(?![a-z])", owner, re.I) for name in _private_names())
    return is_named and without_private(owner) != owner


def _private_names() -> set[str]:
    names = {platform.node(), platform.node().partition(".")[0]}
    names |= {os.environ.get(name, "") for name in ("USER", "LOGNAME", "USERNAME", "HOSTNAME")}
    with suppress(RuntimeError):  # a container's user may have no home
        names |= {str(Path.home()), Path.home().name}
    with suppress(OSError, KeyError):
        names.add(getpass.getuser())
    return {name for name in names if len(name) > 1 and name.lower() not in _COMMON_NAMES}

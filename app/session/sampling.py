"""A chat's sampling: the defaults, under the model's own values, under the user's settings, under the chat's."""

from collections.abc import Mapping
from typing import Any

from redkiln.app.config.file import layered_overrides
from redkiln.app.library.local.store import spellings
from redkiln.app.session.session import Session
from redkiln.engine.settings import Overrides, Sampling, parse_settings

SAMPLING_KEYS = Sampling.__struct_fields__


def sampling_for(session: Session, own: Mapping[str, Any]) -> Sampling:
    return parse_settings(*_layers(session).values(), own).sampling()


def starting_values(session: Session) -> dict[str, tuple[Any, str]]:
    """For each key, its value in a chat that sets none, and where that comes from."""
    layers, sampling = _layers(session), sampling_for(session, {})
    sources = {key: source for source, layer in layers.items() for key in layer}
    return {key: (getattr(sampling, key), sources.get(key, "default")) for key in SAMPLING_KEYS}


def checked_sampling(texts: Mapping[str, Any]) -> Overrides:
    """Typed values for what was typed. An empty text sets nothing."""
    given = {key: text for key, text in _set_in(texts).items() if text not in ("", [])}
    settings = parse_settings(given)
    return {key: list(settings.stop) if key == "stop" else getattr(settings, key) for key in given}


def _layers(session: Session) -> dict[str, Mapping[str, Any]]:
    # Read for each reply, so that a change to the config file needs no reload.
    chosen = layered_overrides(spellings(session.model.name if session.model else session.spec), session.command_line)
    return {"the model's own": session.recommended_sampling, "your settings": _set_in(chosen)}


def _set_in(layer: Mapping[str, Any]) -> Overrides:
    return {
        key: value
        for key, value in layer.items()
        if key in SAMPLING_KEYS and (key == "stop" or str(value).strip().lower() != "auto")
    }

"""The settings for one load: the tuned profiles, under the config file, under the command line."""

from msgspec.structs import replace

from redkiln.app.config.file import layered_overrides
from redkiln.app.library.hub.obtain import with_draft_path
from redkiln.app.library.local.store import LocalModel, spellings
from redkiln.app.profiles.store import Layered, ProfileStore, describe_tuned, lay_under
from redkiln.engine.api.events import Loaded
from redkiln.engine.hardware.placement import place
from redkiln.engine.runtimes.installed import Runtime, installed_runtimes
from redkiln.engine.settings import Overrides, parse_settings


class TunedSettings:
    def __init__(self, model: LocalModel, command_line: Overrides, vision: Overrides | None = None) -> None:
        config = with_draft_path(layered_overrides(spellings(model.name), {}))
        command_line = with_draft_path(command_line) | (vision or {})
        self.untuned = config | command_line
        settings = parse_settings(self.untuned)
        self._gpu = place(settings).gpu
        store = ProfileStore.for_settings(model, settings) if settings.profile else None
        history = store.history() if store else ()
        self._is_for_other_weights = bool(store and store.has_only_other_weights)
        runtimes = installed_runtimes() if history else []
        self.by_runtime: dict[Runtime, Layered] = {
            runtime: lay_under(profile, config, command_line)
            for profile in history
            for runtime in runtimes
            if profile.runs_on(runtime)
        }
        chooser = next((profile for profile in reversed(history) if profile.chooses_engine), None)
        self._lost = chooser if chooser and not any(map(chooser.runs_on, runtimes)) else None
        is_open = settings.engine is None and settings.runtime is None and not self._lost
        is_open = is_open and not ((settings.vision or settings.is_split) and chooser and chooser.engine == "triton")
        self.choice = {"engine": chooser.engine, "runtime": chooser.runtime} if chooser and is_open else {}

    def explained(self, loaded: Loaded, runtime: Runtime) -> Loaded:
        """With what the profile did, and what it could not do."""
        notes = []
        if self._is_for_other_weights:
            notes.append("The tuned profile is not used: it was made for other weights. Tune again.")
        if self._lost:
            notes.append(f"The tuned profile is not used: its runtime, {self._lost.runtime}, is gone. Tune again.")
        reason = "chosen by the tuned profile" if self.choice else loaded.reason
        if layered := self.by_runtime.get(runtime):
            profile = layered.profile
            in_force = {key: value for key, value in profile.settings.items() if key not in layered.overridden}
            reason += f"; tuned: {describe_tuned(in_force, profile.knobs)}" if in_force else ""
            notes += layered.overridden.values()
            if profile.settings and (updated := profile.updated_since(self._gpu, runtime)):
                cause = f"The tuned profile is stale: the {' and the '.join(updated)} changed."
                notes.append(f"{cause} `redkiln tune MODEL --recheck` tries its knobs again.")
        return replace(loaded, reason=reason, notes=(*loaded.notes, *notes))

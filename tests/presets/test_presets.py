import tomllib
from pathlib import Path

import pytest
from msgspec.structs import asdict

from redkiln.engine.hardware.placement import place
from redkiln.engine.settings import parse_settings
from redkiln.presets.devices import known_devices
from redkiln.presets.preset import load_preset, preset_entries, preset_files
from redkiln.presets.runtimes import recipes
from support import sysfs


@pytest.mark.parametrize("name", preset_files())
def test_a_preset_is_complete_names_real_cards_and_explains_each_value(name):
    assert set(preset_entries(name)) == set(asdict(load_preset(name))) - {"name"}
    assert all(len(entry.why) > 10 for entry in preset_entries(name).values())
    assert set(preset_files()[name].cards) <= {device.name for device in known_devices()}


def test_settings_override_the_8060s_findings(machine):
    machine(sysfs.HALO_SMALL_CARVE_OUT)
    on, off = (
        place(parse_settings(given)).preset.matvec_down for given in ({}, {"wide_loads": "off", "stagger": "off"})
    )
    assert (on.wide_above_bytes, on.stagger, off.wide_above_bytes, off.stagger) == (2 * 2**20, True, None, False)


def test_runtimes_pin_the_same_versions_as_the_app():
    needs = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    packages = {package for recipe in recipes().runtimes for step in recipe.steps for package in step.packages}
    pinned = {package for package in packages if package.startswith("llama")}
    assert pinned | {package for package in recipes().worker_packages if ">" in package} <= set(needs)

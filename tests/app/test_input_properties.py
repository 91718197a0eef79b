"""Settings, config files, knob files and records: any input works all the way, or is refused in plain words."""

import json
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import msgspec
import pytest
import tomlkit
from hypothesis import example, given
from hypothesis import strategies as st

from redkiln.app.config.allow_list import is_shared
from redkiln.app.config.file import parse_assignments, parse_config
from redkiln.app.config.knobs import changes_of, parse_knobs
from redkiln.app.config.preferences import PREFERENCE_FIELDS
from redkiln.app.rates.borrowing import knobs_of_record
from redkiln.app.rates.compare import compare, describe_comparison
from redkiln.app.rates.export import SUFFIXES, exported
from redkiln.app.rates.record import read_rates
from redkiln.app.tuner.schedule import Request, plan_trials
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.settings import Settings, parse_settings, spelled, value_of
from redkiln.presets.knob import Knob
from support.properties import examples, scalars, spoiled, texts, values
from support.records import XTX_RECORD
from support.simulated_harness import SimulatedHarness

pytestmark = pytest.mark.slow

STORED = Path(__file__).parent / "stored" / "v1"
MEMBERS = ("env.RADV_PERFTEST", "env.GPU_MAX_HW_QUEUES", "env.LD_PRELOAD", "tiles.gemm", "tiles.", "context.x")
keys = st.sampled_from([*Settings.__struct_fields__, *MEMBERS])
sensible = st.sampled_from((2, 64, 0.5, "Q8_0", "triton", "2 GB", "64x64x32x4x1", "unset", "cores", "mtp", [1, 2]))
layers = st.dictionaries(keys, sensible | values, min_size=1, max_size=2)


def refusal_of(read, *arguments):
    """None if it is read. Anything but a short RedkilnError fails the test."""
    try:
        read(*arguments)
    except RedkilnError as refusal:
        assert len(str(refusal)) < 900
        return refusal
    return None


def as_toml(table):
    return tomlkit.dumps(table).encode(errors="replace").decode()


@examples(300)
@given(keys, sensible | values)
@example("vram_budget", "9" * 400 + "GiB")
@example("gpu", False)
@example("stop", "\udcff")
def test_a_setting_is_refused_by_name_or_reaches_the_worker_and_can_be_typed_again(key, value):
    if refusal := refusal_of(parse_settings, {key: value}):
        members = map(repr, value) if key in ("env", "tiles") and isinstance(value, dict) else ()
        assert any(name[:99] in refusal.cause for name in (key.rpartition(".")[2], *members))
        return
    settings = parse_settings({key: value})
    assert msgspec.json.decode(msgspec.json.encode(settings), type=Settings) == settings
    if key not in ("stop", "env", "tiles") and (taken := value_of(settings, key)) != "unset":
        assert value_of(parse_settings(parse_assignments([f"{key}={spelled(taken)}"])), key) == taken


@examples(100)
@given(layers | st.dictionaries(st.sampled_from([*PREFERENCE_FIELDS, "models", "format_version"]), values), texts)
def test_a_config_file_is_refused_by_name_or_gives_usable_settings(table, model):
    for text in (as_toml(table), as_toml({"models": {model: table}})):
        if refusal := refusal_of(parse_config, text):
            assert "config.toml" in refusal.cause
        else:
            config = parse_config(text)
            parse_settings(config.settings, *config.per_model.values())
            Path(config.preferences.models_dir or "").exists()


@examples(100)
@given(spoiled((STORED / "config.toml").read_bytes()), spoiled((STORED / "knobs.toml").read_bytes()))
def test_spoiled_toml_is_read_or_refused_by_name(config, knobs):
    if refusal := refusal_of(parse_config, config.decode(errors="replace")):
        assert "config.toml" in refusal.cause
    if refusal := refusal_of(parse_knobs, "k.toml", knobs.decode(errors="replace")):
        assert "k.toml" in refusal.cause


@examples(150)
@given(
    st.dictionaries(keys.filter(is_shared) | keys, sensible | values, min_size=1, max_size=2),
    st.just({}) | st.dictionaries(st.sampled_from(Knob.__struct_fields__), values, max_size=1),
)
@example({"threads": 2}, {"applies": {"": False}})
def test_a_knob_is_refused_with_its_line_or_sets_only_what_is_allowed_and_can_be_planned(settings, fields):
    text = as_toml({"knob": [{"id": "k", "settings": settings} | fields]})
    if refusal := refusal_of(parse_knobs, "k.toml", text):
        assert "k.toml" in refusal.cause and "line" in refusal.cause
        return
    [knob] = parse_knobs("k.toml", text)
    assert changes_of(knob) and all(is_shared(key) for change in changes_of(knob) for key in change)
    for trial in plan_trials(Request([knob], named=True), SimulatedHarness(None).situation()):
        assert trial.verdict == "skipped" or parse_settings(trial.change)


def places(node):
    for key in node if isinstance(node, dict) else range(min(len(node), 1)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def use_in_every_way(path):
    record = read_rates(path)
    texts = {name: exported([record], name).encode() for name in SUFFIXES}
    ElementTree.fromstring(texts["svg"])
    describe_comparison(compare(XTX_RECORD, record), ("A", "B"))
    with suppress(RedkilnError):
        list(plan_trials(Request(knobs_of_record(path, []), named=True), SimulatedHarness(None).situation()))
    path.write_bytes(texts["json"])
    assert read_rates(path) == record


@examples(12)
@given(st.none() | scalars | sensible | st.sampled_from(([], {}, "9999999K", 1e-6, 1e9)) | values)
@example("=<a\x1b")
def test_a_record_with_any_value_anywhere_is_refused_by_name_or_exports_and_compares(tmp_path, value):
    fields = json.loads((STORED / "rates.json").read_bytes())
    for node, key in list(places(fields)):
        truth, node[key] = node[key], value
        (path := tmp_path / "r.json").write_text(json.dumps(fields))
        node[key] = truth
        if refusal := refusal_of(use_in_every_way, path):
            assert "r.json" in refusal.cause


@examples(60)
@given(spoiled((STORED / "rates.json").read_bytes()))
def test_a_spoiled_record_is_refused_by_name_or_exports_and_compares(tmp_path, data):
    (path := tmp_path / "r.json").write_bytes(data)
    if refusal := refusal_of(use_in_every_way, path):
        assert "r.json" in refusal.cause

"""Plans for a model on two cards, from sysfs trees."""

import dataclasses

import pytest

from redkiln.engine.backends.choice import choose_engines
from redkiln.engine.backends.llamacpp import loading
from redkiln.engine.backends.llamacpp.devices import Device
from redkiln.engine.common.errors import DoesNotFit, RedkilnError
from redkiln.engine.convert.shapes import MIX, SHAPES
from redkiln.engine.convert.synthetic import synthetic_header
from redkiln.engine.gguf.header import SkippedArray
from redkiln.engine.hardware import sensors
from redkiln.engine.hardware.masks import worker_environment
from redkiln.engine.hardware.placement import place
from redkiln.engine.memory.planner import Planner
from redkiln.engine.memory.split import card_rooms
from redkiln.engine.memory.split_offer import split_offer
from redkiln.engine.runtimes import routes
from redkiln.engine.runtimes.installed import Runtime
from redkiln.engine.settings import parse_settings
from support.sysfs import GIB, IGPU, RX_9060_XT, RX_9070, XTX, write_files


@pytest.fixture(autouse=True)
def roomy_ram(monkeypatch):
    read = sensors.Sensors.read
    monkeypatch.setattr(
        sensors.Sensors, "read", lambda *given: dataclasses.replace(read(*given), ram_available=60 * GIB)
    )


def header_of(shape, format_name=MIX):
    header = synthetic_header(SHAPES[shape], format_name)
    header.metadata["tokenizer.ggml.tokens"] = SkippedArray(SHAPES[shape].vocabulary)
    return header


def planned(header, **overrides):
    placement = place(settings := parse_settings({"gpu": "0,1", "speculation": "off"}, overrides))
    rooms = card_rooms(placement.gpus, settings) if placement.others else ()
    return Planner(header, "llamacpp", placement.gpu, True, rooms).choose(settings, placement.preset)


def test_each_card_is_filled_to_the_same_share_of_what_it_has_free(machine):
    _, second = machine(XTX, RX_9070)
    header = header_of("qwen3-30b-a3b", "Q6_K")
    choice = planned(header)
    large, small = choice.plan.devices
    assert (choice.context, choice.offload, large.layers + small.layers) == (32768, None, 49)
    assert (large.available, small.available) == (23.25 * GIB, 15.25 * GIB)
    assert abs(large.needed / large.available - small.needed / small.available) < 0.04
    assert large.needed + small.needed == choice.plan.total > header.file_bytes
    assert [part.pci for part in planned(header, gpu="1,0").plan.devices] == [small.pci, large.pci]
    write_files(second, {"mem_info_vram_used": 8 * GIB})
    assert 0 < planned(header).plan.devices[1].layers < small.layers - 4


def test_two_cards_that_are_too_small_give_up_experts_or_say_which_lacks_what(machine):
    machine(RX_9070, RX_9060_XT)
    choice = planned(header := header_of("qwen3-30b-a3b", "Q8_0"))
    assert choice.offload and all(0.85 * one.available < one.needed <= one.available for one in choice.plan.devices)
    with pytest.raises(DoesNotFit, match=r"On Radeon RX 9070 it needs .* of 15.2 GiB. On Radeon RX 9060 XT"):
        planned(header_of("qwen3-8b"), context=262144, gpu_layers=99)
    with pytest.raises(RedkilnError, match="cannot have a cache of experts"):
        planned(header, expert_cache="4GiB")


@pytest.mark.parametrize(
    ("cards", "format_name", "overrides", "offered"),
    [
        ((RX_9070, RX_9060_XT), MIX, {}, "gpu=0,1."),
        ((RX_9070, IGPU, RX_9060_XT), MIX, {}, "gpu=0,2."),
        ((RX_9070, XTX), MIX, {}, ""),
        ((RX_9070, RX_9060_XT), "Q8_0", {}, ""),
        ((RX_9070, IGPU), MIX, {}, ""),
        ((RX_9070, RX_9060_XT), MIX, {"gpu": "none"}, ""),
    ],
)
def test_a_split_is_offered_only_for_a_model_that_fits_both_and_neither(
    machine, cards, format_name, overrides, offered
):
    machine(*cards)
    offer = split_offer(header_of("qwen3-30b-a3b", format_name), parse_settings(overrides))
    assert offer.rpartition(" ")[2] == offered


def test_a_worker_sees_both_cards_and_finds_each_by_its_address(machine, monkeypatch):
    machine(XTX, IGPU, XTX)
    placement = place(settings := parse_settings({"gpu": [2, 0]}))
    assert worker_environment({}, placement.gpu, settings.gpu, placement.others)["ROCR_VISIBLE_DEVICES"] == "2,0"
    seen = [Device(bus, "Vulkan", "AMD Radeon", f"0000:0{bus}:00.0", bus == 4) for bus in (3, 4, 5)]
    monkeypatch.setattr(loading, "gpu_devices", lambda: seen)
    assert loading.choose_devices(placement.gpus, settings) == ([seen[2], seen[0]], [])
    for wrong, cause in (("0,0", "different cards"), ("0,", "different cards"), ("0,7", "no card here")):
        with pytest.raises(RedkilnError, match=cause):
            place(parse_settings({"gpu": wrong}))


def test_a_split_runs_only_on_a_llamacpp_that_drives_every_card(machine, monkeypatch):
    machine(XTX, RX_9070)
    header, placement = header_of("qwen3-8b"), place(settings := parse_settings({"gpu": "0,1"}))
    vulkan, hip, cpu = (
        Runtime(name, name, "llamacpp", "/none/bin/python", build, "1", gfx)
        for name, build, gfx in (("vulkan", "vulkan", None), ("hip", "hip", "gfx1100"), ("app", "cpu", None))
    )
    monkeypatch.setattr(routes, "installed_runtimes", lambda: [vulkan, hip, cpu])
    found = routes.find_routes(header, settings, placement)
    assert (found.contenders, found.last_resort) == ([vulkan], None)
    with pytest.raises(RedkilnError, match=r"without RPC(?s:.*)--only vulkan --from-source"):
        routes.find_routes(header, parse_settings({"gpu": "0,1", "remote": "localhost:1"}), placement)
    with pytest.raises(RedkilnError, match=r"Only llama\.cpp splits"):
        choose_engines(header, parse_settings({"gpu": "0,1", "engine": "triton"}), placement)
    monkeypatch.setattr(routes, "installed_runtimes", lambda: [hip, cpu])
    with pytest.raises(RedkilnError, match=r"No installed llama\.cpp can use"):
        routes.find_routes(header, settings, placement)


@pytest.mark.parametrize("wrong", ["box", "box:0", "box:70000", "[::1]:5", "http://box:5", "a:1,a:1"])
def test_an_address_that_cannot_be_one_is_refused(wrong):
    with pytest.raises(RedkilnError, match="Setting 'remote'"):
        parse_settings({"remote": wrong})

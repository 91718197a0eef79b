"""An 8060S in a PC of 128 GB, of which 64 are reserved."""

import dataclasses
import re

import pytest
from msgspec.structs import replace

from redkiln.engine.api.events import MemoryPlan
from redkiln.engine.hardware.detection import detect_gpus
from redkiln.engine.hardware.health import raise_gtt_advice
from redkiln.engine.hardware.sensors import Sensors
from redkiln.engine.memory.room import measure_room
from redkiln.engine.settings import Settings
from support import sysfs
from support.sysfs import GIB


def model(gib, host_gib=1):
    return MemoryPlan(weights=gib * GIB, cache=0, recurrent_state=0, scratch=0, runtime=0, host=host_gib * GIB)


@pytest.fixture
def halo(machine):
    machine((*sysfs.HALO_SMALL_CARVE_OUT[:4], 64 * GIB, 31 * GIB))
    return dataclasses.replace(Sensors(detect_gpus()[0]).read(), ram_total=62 * GIB, ram_available=58 * GIB)


def room_of(reading, **changes):
    return measure_room(dataclasses.replace(reading, **changes), Settings(), on_gpu=True)


@pytest.mark.parametrize(("build", "largest_gib"), [("vulkan", 94), ("hip", 63), ("rocm", 63)])
def test_on_linux_only_vulkan_adds_the_pools_up(halo, build, largest_gib):
    room = room_of(halo.seen_by(build))
    assert room.holds(model(largest_gib)) and not room.holds(model(largest_gib + 1))


def test_only_what_overflows_the_carve_out_takes_ram(halo):
    room = room_of(halo.seen_by("vulkan"), ram_available=12 * GIB)
    assert room.holds(model(73)) and room.ram_shortfall(model(74)) and room.ram_shortfall(model(1, host_gib=12))
    assert (room.for_gpu / GIB, room.spare(model(10)) / GIB) == (74.25, 63.25)


def test_the_advised_limit_gives_the_memory_that_is_wanted(halo):
    pages = int(re.search(r"pages_limit=(\d+)", raise_gtt_advice(halo.gpu.seen_by("vulkan"), 110 * GIB))[1])
    assert pages * 4096 == 46 * GIB
    on_windows = replace(halo.gpu, source="dxgi", pools_add_up=True, gtt_bytes=32 * GIB)
    assert "at least 96 GiB" in raise_gtt_advice(on_windows, (96 + 16) * GIB)


def test_a_discrete_card_never_counts_gtt(machine):
    machine(sysfs.XTX)
    assert detect_gpus()[0].seen_by("vulkan").memory_budget_bytes == 24 * GIB

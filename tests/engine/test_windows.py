"""The Windows code against stand-ins that write the structures at the offsets which Microsoft documents."""

import ctypes
import struct
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from redkiln.engine.backends.llamacpp.devices import Device, device_of
from redkiln.engine.common import storage
from redkiln.engine.common.errors import EngineFailure, from_os_error
from redkiln.engine.hardware import dxgi, pdh
from redkiln.engine.hardware.gpu import Gpu, GpuReading
from redkiln.engine.runtimes import routes
from redkiln.engine.runtimes.installed import Runtime
from redkiln.engine.worker.jobs import Jobs
from redkiln.engine.worker.messages import Cards, ListCards, encode, job_decoder, response_decoder

GIB = 2**30
# Name, vendor, device, revision, dedicated, shared, LUID, PCI bus
ADAPTERS = [
    ("AMD Radeon(TM) Graphics", 0x1002, 0x164E, 0xC1, GIB // 2, 16 * GIB, 0xA1, 0x13),
    ("AMD Radeon RX 7900 XTX", 0x1002, 0x744C, 0xC8, 24 * GIB - 2**26, 16 * GIB, 0xB2, 3),
    ("AMD Radeon RX 7900 XTX", 0x1002, 0x744C, 0xC8, 24 * GIB - 2**26, 16 * GIB, 0xC3, 3),
    ("Microsoft Basic Render Driver", 0x1414, 0x8C, 0, 0, 16 * GIB, 0xD4, 0xFFFFFFFF),
]
OURS, OTHER = "luid_0x00000000_0x000000B2_phys_0", "luid_0x00000000_0x000000A1_phys_0"
COUNTERS = {
    pdh.DEDICATED: {OURS: 5 * GIB, OTHER: GIB},
    pdh.SHARED: {OURS: GIB},
    pdh.PROCESS_DEDICATED: {f"pid_7_{OURS}": 4 * GIB, f"pid_77_{OURS}": GIB},
    pdh.LOAD: {
        f"pid_7_{OURS}_eng_2_engtype_Compute 0": 70,
        f"pid_77_{OURS}_eng_2_engtype_Compute 0": 5,
        f"pid_77_{OURS}_eng_0_engtype_3D": 20,
        f"pid_9_{OTHER}_eng_0_engtype_3D": 99,
    },
}


def write(address, layout, *values):
    ctypes.memmove(address, data := struct.pack(layout, *values), len(data))
    return 0


class FakeWindows:
    def __init__(self):
        self.alive, self.released = [], 0

    def com_object(self, methods):
        def release(_):
            self.released += 1
            return 0

        table = (ctypes.c_void_p * 13)()
        for place, method in {2: release, **methods}.items():
            self.alive.append(
                ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * method.__code__.co_argcount)(method)
            )
            table[place] = ctypes.cast(self.alive[-1], ctypes.c_void_p)
        self.alive.append(ctypes.pointer(table))
        return ctypes.addressof(self.alive[-1])

    def adapter(self, name, vendor, device, revision, dedicated, shared, luid, _bus):
        fields = name.encode("utf-16-le"), vendor, device, 0, revision, dedicated, 0, shared, luid, 0, 0
        return self.com_object(
            {
                9: lambda _, guid, out: write(out, "<4H", 1001, 21025, 0, 32),
                10: lambda _, out: write(out, "<256s4I3Q3I", *fields),
            }
        )

    def CreateDXGIFactory1(self, guid, out):
        def enumerate_adapters(_, index, adapter):
            return write(adapter, "<Q", self.adapter(*ADAPTERS[index or 0])) if (index or 0) < len(ADAPTERS) else -1

        return write(out, "<Q", self.com_object({12: enumerate_adapters}))

    def D3DKMTOpenAdapterFromLuid(self, request):
        luid = struct.unpack("<I", ctypes.string_at(request, 4))[0]
        return write(request, "<3I", luid, 0, luid)

    def D3DKMTQueryAdapterInfo(self, request):
        handle, kind, data, size = struct.unpack("<IIQI", ctypes.string_at(request, 20))
        assert (kind, size) == (6, 12)
        return write(data, "<3I", next(adapter[7] for adapter in ADAPTERS if adapter[6] == handle), 0, 0)

    def PdhAddEnglishCounterW(self, query, path, _, out):
        return write(out, "<Q", list(COUNTERS).index(path) + 1) if path in COUNTERS else 1

    def PdhGetFormattedCounterArrayW(self, counter, kind, size, count, buffer):
        values = list(COUNTERS.values())[counter.value - 1]
        write(size, "<I", 24 * len(values)), write(count, "<I", len(values))
        for index, (name, value) in enumerate(values.items() if buffer else ()):
            self.alive.append(ctypes.create_unicode_buffer(name))
            write(ctypes.addressof(buffer) + 24 * index, "<QI4xd", ctypes.addressof(self.alive[-1]), 0, value)
        return 0 if buffer else 0x800007D2

    D3DKMTCloseAdapter = PdhOpenQueryW = PdhCollectQueryData = PdhCloseQuery = staticmethod(lambda *_: 0)


@pytest.fixture
def windows(monkeypatch):
    fake = FakeWindows()
    monkeypatch.setattr(dxgi, "system_library", lambda _: fake)
    return fake


def test_each_radeon_is_listed_once_with_its_pci_address(windows):
    igpu, xtx = dxgi.detect()
    assert (igpu.gfx, igpu.integrated, igpu.pci) == ("gfx1036", True, "0000:13:00.0")
    assert (xtx.name, xtx.gfx, xtx.pci, xtx.driver) == (
        "Radeon RX 7900 XTX",
        "gfx1100",
        "0000:03:00.0",
        "32.0.21025.1001",
    )
    assert windows.released == len(ADAPTERS) + 1


def test_counters_give_memory_and_the_busiest_engine(windows):
    sensors = pdh.Sensors(dxgi.detect()[1])
    assert sensors.read(7) == GpuReading(vram_used=5 * GIB, gtt_used=GIB, worker_vram=4 * GIB, load_percent=75)
    assert sensors.processes() == {7: 4 * GIB, 77: GIB}


def test_an_apu_has_its_reserved_and_its_shared_memory_with_every_runtime(windows, monkeypatch):
    monkeypatch.setitem(globals(), "ADAPTERS", [("8060S", 0x1002, 0x1586, 0xC1, 64 * GIB, 32 * GIB, 0xA1, 3)])
    assert dxgi.detect()[0].memory_budget_bytes == 96 * GIB


def test_a_pc_without_counters_reads_nothing(windows, monkeypatch):
    gpu = dxgi.detect()[1]
    monkeypatch.setattr(dxgi, "system_library", lambda _: SimpleNamespace(PdhOpenQueryW=lambda *_: 1))
    assert pdh.Sensors(gpu).read(7) == GpuReading()


@pytest.mark.parametrize(
    ("card", "name", "gfx", "integrated"),
    [
        (("AMD Radeon(TM) 860M Graphics", 0x1002, 0x1114, 0xC2, 8 * GIB), "Radeon 860M", "gfx1152", True),
        (("AMD Radeon(TM) Graphics", 0x1002, 0x1902, 0xC0, 8 * GIB), "Radeon Graphics (gfx1153)", "gfx1153", True),
        (("AMD Radeon PRO W7700", 0x1002, 0x7470, 0, 16 * GIB), "Radeon PRO W7700", "gfx1101", False),
        (("AMD Radeon(TM) 680M", 0x1002, 0x1681, 0xC8, 4 * GIB), "Radeon(TM) 680M", None, True),
        (("Radeon RX 550", 0x1002, 0x699F, 0xC7, 2 * GIB), "Radeon RX 550", None, False),
        (("AMD Radeon 760M Graphics", 0x1002, 0x15BF, 0xC3, 4 * GIB), "Radeon 760M", "gfx1103", True),
        (("AMD Radeon RX 5700M", 0x1002, 0x731F, 0xC3, 8 * GIB), "Radeon RX 5700M", None, False),
    ],
)
def test_a_card_gets_its_target_from_the_table_or_its_kind_from_its_name(
    windows, monkeypatch, card, name, gfx, integrated
):
    monkeypatch.setitem(globals(), "ADAPTERS", [(*card, 16 * GIB, 0xA1, 3)])
    assert [(gpu.name, gpu.gfx, gpu.integrated) for gpu in dxgi.detect()] == [(name, gfx, integrated)]


@pytest.mark.parametrize(
    ("name", "integrated", "handle"),
    [("Radeon RX 9070", False, 3), ("Radeon RX 9070 XT", False, 2), ("Radeon 780M", True, 4), ("Radeon X", False, 2)],
)
def test_a_vulkan_device_with_no_pci_address_is_found_by_name_or_kind(name, integrated, handle):
    names = "Intel(R) Arc(TM) B580 Graphics", "AMD Radeon RX 9070 XT", "AMD Radeon RX 9070", "AMD Radeon(TM) Graphics"
    devices = [Device(index, "Vulkan", text, None, index == 4) for index, text in enumerate(names, 1)]
    gpu = Gpu(name=name, source="dxgi", handle="", pci="0000:03:00.0", integrated=integrated)
    assert device_of(gpu, devices).handle == handle
    assert device_of(gpu, devices[:1]) is None


@pytest.mark.parametrize(
    ("build", "answer", "masks"),
    [
        ("rocm", Cards(("0000:13:00.0", "0000:03:00.0")), [None, "1", "1"]),
        ("hip", EngineFailure("It crashed."), [None, "7", None, "7"]),
        ("vulkan", None, ["7", "7"]),
    ],
)
def test_hip_is_asked_once_for_its_order_and_then_sees_one_card(windows, monkeypatch, build, answer, masks):
    started = []

    class Worker(nullcontext):
        def __init__(self, command, variables):
            super().__init__()
            started.append(variables.get("HIP_VISIBLE_DEVICES"))

        def run(self, job):
            if isinstance(answer, Exception):
                raise answer
            yield answer

    monkeypatch.setattr(routes, "Worker", Worker)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "7")
    for _ in range(2):
        routes.start_worker(Runtime(build, "", "triton", "python", build, "1"), dxgi.detect()[1], None)
    assert started == masks


def test_a_worker_lists_torchs_cards_in_torchs_order(monkeypatch):
    cards = [SimpleNamespace(pci_domain_id=0, pci_bus_id=bus, pci_device_id=0) for bus in (0x13, 3)]
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.init", lambda: None)
    monkeypatch.setattr("torch.cuda.device_count", cards.__len__)
    monkeypatch.setattr("torch.cuda.get_device_properties", cards.__getitem__)
    monkeypatch.setattr("redkiln.engine.backends.llamacpp.library.log.echo", False)
    sent = []
    Jobs()(job_decoder.decode(encode(1, ListCards("triton")))[1], sent.append, None)
    assert [response_decoder.decode(encode(1, event))[1] for event in sent] == [Cards(("0000:13:00.0", "0000:03:00.0"))]


@pytest.mark.parametrize(("refusals", "kept"), [(3, "new"), (99, "old")])
def test_a_file_that_a_scanner_holds_is_replaced_when_it_lets_go(tmp_path, monkeypatch, refusals, kept):
    path, replace, held = tmp_path / "file", Path.replace, PermissionError(13, "Access is denied")
    held.winerror, refusals = 5, [held] * refusals

    def refusing(source, target):
        if refusals:
            raise refusals.pop()
        return replace(source, target)

    path.write_text("old")
    monkeypatch.setattr(Path, "replace", refusing)
    monkeypatch.setattr(storage, "_PAUSES_S", 6 * [0])
    with pytest.raises(PermissionError) if kept == "old" else nullcontext(), storage.replacing(path) as aside:
        aside.write_text("new")
    assert [file.read_text() for file in tmp_path.iterdir()] == [kept]


@pytest.mark.parametrize(("length", "words"), [(100, "No such file"), (300, "too long for Windows")])
def test_a_path_past_the_limit_is_not_called_missing(monkeypatch, length, words):
    monkeypatch.setattr("redkiln.engine.common.errors.sys", SimpleNamespace(platform="win32"))
    assert words in from_os_error(FileNotFoundError(2, "No such file or directory", length * "x")).cause

"""A PC on which every screen looks the same wherever the tests run: a 7900 XTX, fixed sensors and a canned engine."""

import os
import sys
from datetime import datetime
from functools import partial
from types import SimpleNamespace

from redkiln.app.chat.records import ChatMessage, SavedChat
from redkiln.app.chat.store import ChatStore
from redkiln.app.common.display import printable
from redkiln.app.setup.plan import plan_setup
from redkiln.engine.api.events import Finished, Fragment, Loaded, MemoryPlan, PromptRead
from redkiln.engine.common.storage import write_record
from redkiln.engine.hardware.facts import FACTS_FILE, Facts
from redkiln.engine.hardware.sysfs import sysfs_root
from redkiln.engine.runtimes.installed import APP, Runtime
from redkiln.engine.settings import Settings
from redkiln.engine.text.window import Fitted
from redkiln.engine.worker.messages import Load
from support import sysfs
from support.sysfs import GIB

REPLY = "Use a **slice** with a step of -1:\n\n```python\nbackwards = text[::-1]\n```\n\nIt works on lists too."
FINISHED = Finished("end_of_turn", 1200, 0, 96, 2950.0, 118.4, 0.41)


class CannedWorker:
    pid, alive = 2**30, True

    def __init__(self, *_):
        pass

    def run(self, job, stop=None, enough=None):
        if isinstance(job, Load):
            settings = Settings(gpu_layers=37, context=8192, preset="rx7900xtx")
            plan = MemoryPlan(weights=5 * GIB, cache=GIB, recurrent_state=0, scratch=0, runtime=0, host=0)
            yield Loaded("llamacpp", "Radeon RX 7900 XTX", "", settings, memory_plan=plan)
        else:
            yield from (Fitted(1200, 8192, 0), PromptRead(2950.0), Fragment("", "A slice will do.", 8, 118.4))
            yield from (Fragment(REPLY, "", 96, 118.4), FINISHED)

    def close(self):
        self.alive = False


def stage(monkeypatch, machine, home):
    [card] = machine(sysfs.XTX)
    sysfs.write_files(card, {"mem_info_vram_used": 7 * GIB, "mem_info_vis_vram_total": 2**28})
    facts = Facts(system="linux", kernel="6.18", ram_bytes=64 * GIB, has_gpu_llamacpp=True)
    write_record(sysfs_root() / FACTS_FILE, facts)
    vulkan = Runtime(APP, "llama.cpp Vulkan", "llamacpp", sys.executable, "vulkan", "1")

    def without_our_folder(text):
        return printable(text.replace(str(home), "~/redkiln").replace(os.sep, "/"))

    for target, stand_in in {
        "psutil.virtual_memory": lambda: SimpleNamespace(total=64 * GIB, available=52 * GIB),
        "shutil.disk_usage": lambda _: SimpleNamespace(free=500 * GIB),
        "redkiln.engine.hardware.sensors._resident_bytes": lambda _: None,
        "redkiln.engine.hardware.sensors.Sensors.holders": lambda _: {},
        "redkiln.engine.runtimes.installed._own_triton": lambda: None,
        "redkiln.engine.runtimes.installed._own_llamacpp": lambda: vulkan,
        "redkiln.app.library.fit.assess._largest_child": lambda: None,
        "redkiln.app.tui.screens.chat.view.READING_INTERVAL_S": 3600,
        "redkiln.app.tui.screens.setup.plan_setup": partial(plan_setup, system="linux"),
        "redkiln.app.tui.screens.log.printable": without_our_folder,
        "redkiln.app.tui.widgets.table.printable": without_our_folder,
    }.items():
        monkeypatch.setattr(target, stand_in)
    for variable in ("NO_COLOR", "HSA_OVERRIDE_GFX_VERSION"):
        monkeypatch.delenv(variable, raising=False)


def save_chats(model, *questions):
    with ChatStore() as store:
        for day, question in enumerate(questions, 1):
            noon = datetime(2024, 3, day, 12).timestamp()  # local, so that it is this day in any time zone
            reply = ChatMessage("assistant", REPLY, model=model, finished=FINISHED, created=noon)
            store.save(SavedChat(model, messages=[ChatMessage("user", question, created=noon), reply], created=noon))

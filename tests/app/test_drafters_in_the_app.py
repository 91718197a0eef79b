"""Speculation outside the engine: pulling a drafter, naming one, and what a rates row says."""

from pathlib import Path

import msgspec
import pytest

from redkiln.app.library.hub.obtain import obtain
from redkiln.app.library.hub.pulling import pull
from redkiln.app.library.local.removing import plan_removal
from redkiln.app.measure.arm import Arm
from redkiln.app.rates.caption import caption, device_title, reproduce_command
from redkiln.app.rates.record import read_rates
from redkiln.app.session.session import Session
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.runtimes.routes import start_worker
from support.drafts import model_and_head
from support.models import rewrite, write_tiny

pytestmark = pytest.mark.slow


def test_a_pull_brings_the_head_that_fits_and_a_removal_takes_it(hub, tmp_path):
    whole = write_tiny(tmp_path, "qwen35", has_draft_layer=True)
    model, head = model_and_head(whole, tmp_path)
    foreign = rewrite(head, {"qwen35.attention.head_count": 2}).read_bytes()
    hub.repos["owner/m"] = repo = {"m-Q4_K_M.gguf": model.read_bytes(), "MTP/mtp-a-Q8_0.gguf": foreign}

    def pulled(spec):
        *_, local = pull(spec)
        return sorted(path.name for path in Path(local.path).parent.glob("*.gguf"))

    assert pulled("owner/m") == ["m-Q4_K_M.gguf"]
    repo |= dict.fromkeys(["MTP/mtp-m-BF16.gguf", "MTP/mtp-m-Q8_0.gguf"], head.read_bytes())
    assert pulled("owner/m") == ["m-Q4_K_M.gguf", "mtp-m-Q8_0.gguf"] and len(hub.downloads) == 2
    repo["m-Q8_0.gguf"] = whole.read_bytes()
    assert pulled("owner/m:Q8_0") == ["m-Q8_0.gguf"]
    *_, local = obtain("owner/m:Q4_K_M")
    plan_removal("owner/m:Q4_K_M").run()
    assert not Path(local.path).parent.exists()


def test_a_draft_model_is_named_as_any_model_is(hub, tiny_model):
    hub.repos["owner/Small"] = {"Small-Q8_0.gguf": tiny_model.read_bytes()}
    *_, small = obtain("owner/Small")
    with Session(str(tiny_model), {"draft_model": "Small", "context": 64}) as session:
        list(session.load())
        assert (session.loaded.settings.speculation, session.loaded.settings.draft_model) == ("model", small.path)
    with pytest.raises(RedkilnError, match="not on this PC"), Session(str(tiny_model), {"draft_model": "a/b"}) as other:
        list(other.load())


def test_timed_text_is_never_looked_up(smollm2):
    *_, model = obtain(str(smollm2))
    with Arm("", model, {"context": 512, "threads": 1}, start_worker, 60) as arm:
        list(arm.load())
        with pytest.raises(StopIteration) as ended:
            events = arm.measure(128, 48)
            while True:
                next(events)
        assert arm.session.loaded.settings.speculation == "lookup"
    assert (ended.value.value.tokens_per_step, ended.value.value.draft_acceptance) == (1, None)


def test_a_row_says_what_speculation_did_and_an_old_one_reproduces_without():
    old = read_rates(Path(__file__).parent / "stored" / "v1" / "rates.json")
    assert caption(old)["Speculation"] == "off" and "--set speculation=off" in reproduce_command(old)
    runs = tuple(msgspec.structs.replace(run, tokens_per_step=2.5, draft_acceptance=0.5) for run in old.runs)
    drafted = msgspec.structs.replace(old, runs=runs, settings=old.settings | {"speculation": "mtp"})
    assert caption(drafted)["Speculation"] == "the model's draft layer, up to 3 tokens"
    assert "with speculation" in device_title(drafted) and "speculation" not in reproduce_command(drafted)
    looked_up = msgspec.structs.replace(old, settings=old.settings | {"speculation": "lookup"})
    assert "no part" in caption(looked_up)["Speculation"] and "speculation" not in device_title(looked_up)

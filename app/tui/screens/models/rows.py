"""Models, quants and downloads, as rows of a table."""

from redkiln.app.library.fit import wording
from redkiln.app.library.fit.assess import Fit
from redkiln.app.library.fit.browsing import Quant
from redkiln.app.library.fit.catalogue import Listed
from redkiln.app.library.hub.downloads import Download, describe_download
from redkiln.app.library.local.elsewhere import OLLAMA
from redkiln.app.library.local.inventory import Entry
from redkiln.app.library.local.suitability import HUB_COPY_FIX
from redkiln.app.tui.widgets.table import Column, Row, Tone
from redkiln.engine.common.units import size

_FIT, _ENGINE, _ESTIMATE = wording.FIT_HEADINGS
_SIZE = Column("Size", is_number=True)
LOCAL_COLUMNS = (
    Column("Model"),
    Column("Kept by"),
    _SIZE,
    Column(_FIT, is_toned=True),
    Column(_ENGINE, is_spare=True),
    Column(_ESTIMATE, is_number=True),
)
QUANT_COLUMNS = (
    Column("Quant"),
    _SIZE,
    Column(_FIT, is_toned=True),
    Column(_ENGINE),
    Column(_ESTIMATE, is_number=True),
    Column(""),
)
CATALOGUE_COLUMNS = (
    Column("Model"),
    Column("Meant for", is_number=True),
    _SIZE,
    Column("", is_toned=True),
    Column("", is_spare=True),
)
SEARCH_COLUMNS = (Column("Repo"), Column("Downloads", is_number=True), Column("", is_toned=True))
DOWNLOAD_COLUMNS = (Column("Model"), Column("", is_spare=True), Column("State", is_toned=True))
_TONES: dict[str, Tone] = {
    "gpu": "success",
    "experts_in_ram": "warning",
    "partly_cpu": "warning",
    "experts_on_disk": "error",
    "too_large": "error",
    "no_engine": "error",
    "damaged": "error",
    "not_chat": "muted",
    "unavailable": "muted",
}
_DOWNLOAD_TONES: dict[str, Tone] = {"done": "success", "failed": "error", "paused": "warning"}
_BAR_WIDTH = 12


def local_row(entry: Entry, fit: Fit | None) -> Row:
    model = entry.model
    fix = HUB_COPY_FIX if model.origin == OLLAMA and fit and fit.verdict == "no_engine" else ""
    where = model.path if entry.is_ours else f"Used in place: {model.path}"
    details = (model.name, *(wording.describe_fit(fit) if fit else ()), fix, where)
    return Row(
        model.path + model.name, (entry.title, model.origin, size(model.bytes), *_fit_cells(fit)), details, _tone(fit)
    )


def quant_row(quant: Quant, download: Download | None, is_reading: bool) -> Row:
    state = "here" if quant.here or (download and download.model) else ""
    if download and not state:
        state = {"running": "coming", "done": ""}.get(download.state, download.state)
    files = quant.files[0] + (f", in {len(quant.files)} parts" if quant.files[1:] else "")
    cells = _fit_cells(quant.fit) if quant.fit or is_reading else ("not known", "", "")
    details = wording.describe_fit(quant.fit) if quant.fit else ["Reading its header…" * is_reading]
    return Row(quant.spec, (quant.quant, size(quant.bytes), *cells, state), (files, *details), _tone(quant.fit))


def catalogue_row(listed: Listed, remark: str) -> Row:
    cells = (listed.title, listed.meant_for, size(listed.bytes), remark, listed.about)
    details = (listed.spec, listed.about, "Enter lists its quants, each with its fit and its speed on this PC.")
    return Row(listed.spec, cells, details, "success")


def download_row(download: Download, pause_key: str, remove_key: str) -> Row:
    filled = (
        _BAR_WIDTH if download.model else _BAR_WIDTH * download.done // (download.total or 1) * bool(download.total)
    )
    hints = {
        "done": "Verified. Enter chats with it.",
        "paused": f"Enter goes on from here. {remove_key} deletes what was downloaded.",
        "failed": f"Enter tries again. {remove_key} deletes what was downloaded.",
    }
    hint = hints.get(download.state, f"It goes on while you chat, and after a restart. {pause_key} pauses it.")
    stage = download.progress.stage if download.progress and download.state == "running" else ""
    cells = (download.title, "█" * filled + "░" * (_BAR_WIDTH - filled), describe_download(download))
    details = (download.spec, str(download.problem or stage), hint)
    return Row(download.spec, cells, details, _DOWNLOAD_TONES.get(download.state, ""))


def _fit_cells(fit: Fit | None) -> tuple[str, str, str]:
    return wording.fit_cells(fit) if fit else ("…", "", "")


def _tone(fit: Fit | None) -> Tone:
    return _TONES.get(fit.verdict, "") if fit else ""

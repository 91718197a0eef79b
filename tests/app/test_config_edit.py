"""Changing one key of the config file, and the app's own keys."""

import codecs
import sys
import tomllib

import msgspec
import pytest

from redkiln.app.common.log_tail import LogTail
from redkiln.app.config.edit import save_setting
from redkiln.app.config.file import layered_overrides, machine_settings, parse_assignments, preferences
from redkiln.app.config.preferences import Preferences
from redkiln.app.config.setting_rows import as_text, from_text, setting_rows
from redkiln.app.library.local.store import spellings
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.settings import Settings
from redkiln.engine.settings.declaration import declarations

HAND_WRITTEN = """\
# My settings
temperature   = 0.6   # calmer
stop = [
    "# no comment",  # the first
]
tiles = { matvec_qkv = "2x32x1x2" }

# For the laptop
[models.'tiny']   # the small one
context = 4096 # enough

# Driver
[env]
# for RADV
GGML_VK_DISABLE_F16 = "1"
"""
NAMES = spellings("owner/Tiny:Q8_0")
ROWS = {row.key: row for row in setting_rows(["redkiln"], {})}


@pytest.fixture
def config(home):
    home.mkdir()
    (home / "config.toml").write_text(HAND_WRITTEN)
    return home / "config.toml"


def test_every_setting_has_an_explained_row():
    rows = setting_rows(["redkiln"], {"quit": ("ctrl+q", "Quits.")})
    assert {row.key.partition(".")[0] for row in rows} == {*Settings.__struct_fields__, *Preferences.__struct_fields__}
    assert ROWS["gpu_layers"].explanation.endswith("counts as one. auto: as many as fit. llama.cpp only.")
    assert ROWS["draft_tokens"].limits == "a whole number from 1 up to 7"


def test_a_setting_cannot_be_added_without_its_explanation():
    with pytest.raises(TypeError, match=r"Declare More\.new as Annotated"):
        declarations(msgspec.defstruct("More", [("new", int, 0)], bases=(Settings,), kw_only=True))


def test_every_offered_choice_is_taken_by_the_parser(config):
    for row in (row for row in ROWS.values() if not row.key.startswith("env.GGML")):
        for choice in row.choices:
            value = from_text(row, choice)
            save_setting(row.key, value)
            assert as_text(row, value) == choice


@pytest.mark.parametrize(
    ("key", "value", "names", "old", "new"),
    [
        ("temperature", 0.2, (), "0.6", "0.2"),
        ("context", 512, NAMES, "4096", "512"),
        ("context", None, NAMES, "context = 4096 # enough\n", ""),
        ("tiles.matvec_qkv", "4x32x1x2", (), "2x32x1x2", "4x32x1x2"),
        ("env.GGML_VK_DISABLE_F16", "unset", (), '"1"', '"unset"'),
        ("threads", 2, (), "# For the laptop\n", "# For the laptop\nthreads = 2\n\n"),
        ("threads", 2, NAMES, "# Driver\n", "# Driver\nthreads = 2\n"),
        ("stop", ["x"], (), 'stop = [\n    "# no comment",  # the first\n]', 'stop = ["x"]'),
        ("threads", None, (), "", ""),
        ("threads", None, spellings("other"), "", ""),
    ],
)
def test_only_the_one_value_changes(config, key, value, names, old, new):
    save_setting(key, value, names)
    assert config.read_text() == HAND_WRITTEN.replace(old, new)


@pytest.mark.parametrize(
    "layout",
    [
        "",
        "# only a comment",
        'keys.quit = "f10"\n[models.tiny]\ncontext = 64',
        'models = { tiny = { context = 64 } }\nkeys = { quit = "f10" }',
        '[models.a]\nthreads = 1\n[keys]\n[models.TINY]\n"env.GGML_VK_DISABLE_F16" = "unset"',
        "[models]\n[models.tiny.env]\nGGML_VK_DISABLE_F16 = 1",
    ],
)
def test_any_layout_takes_new_keys_and_keeps_the_old(config, layout):
    config.write_text(layout)
    others = layered_overrides(["a"], {})
    for key, value, names in [
        ("threads", 3, NAMES),
        ("env.GGML_VK_DISABLE_F16", "1", NAMES),
        ("top_k", 5, ()),
        ("keys.help", "f12", ()),
        ("seed", 1, spellings("new.model")),
    ]:
        save_setting(key, value, names)
    kept = {"context": 64} if "context" in layout else {}
    assert layered_overrides(NAMES, {}) == kept | {"threads": 3, "env.GGML_VK_DISABLE_F16": "1", "top_k": 5}
    assert layered_overrides(["a"], {}) == others | {"top_k": 5}
    assert layered_overrides(["new.model"], {}) == {"top_k": 5, "seed": 1}
    assert preferences().keys == {"help": "f12"} | ({"quit": "f10"} if "quit" in layout else {})


def test_a_new_table_that_would_take_in_other_keys_is_refused(config):
    config.write_text(layout := 'models.tiny.context = 64\nkeys.quit = "f10"')
    with pytest.raises(RedkilnError, match="no safe place"):
        save_setting("env.GGML_VK_DISABLE_F16", "1", NAMES)
    assert config.read_text() == layout


@pytest.mark.parametrize(("mark", "encoding"), [(codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le")])
def test_a_file_saved_on_windows_becomes_utf8_and_keeps_its_line_ends(config, mark, encoding):
    config.write_bytes(mark + HAND_WRITTEN.replace("\n", "\r\n").encode(encoding))
    save_setting("temperature", 0.2)
    assert config.read_bytes() == HAND_WRITTEN.replace("0.6", "0.2").replace("\n", "\r\n").encode()


@pytest.mark.skipif(sys.platform == "win32", reason="links and modes")
def test_a_linked_file_stays_linked_and_private(config, tmp_path):
    config.symlink_to(target := config.rename(tmp_path / "dotfile"))
    target.chmod(0o600)
    save_setting("temperature", 0.2)
    assert config.is_symlink() and "0.2" in target.read_text() and target.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("text", "value", "cause"),
    [(HAND_WRITTEN, -1, "cannot be -1"), ("top_k = ", 1, "not valid TOML"), ("format_version = 2", 1, "version 2")],
)
def test_a_refusal_writes_nothing(config, text, value, cause):
    config.write_text(text)
    with pytest.raises(RedkilnError, match=cause):
        save_setting("top_k", value)
    assert config.read_text() == text


def test_typed_text_is_stored_as_toml_would_have_it(config):
    typed = {"vram_budget": "12GiB", "context": " 2048 ", "graph": "off", "stop": "\\n\\n\n end", "gpu": "0"}
    for key, text in typed.items():
        save_setting(key, from_text(ROWS[key], text))
    stored = {"vram_budget": "12GiB", "context": 2048, "graph": False, "stop": ["\n\n", " end"], "gpu": "0"}
    assert tomllib.loads(config.read_text()).items() >= stored.items()
    assert as_text(ROWS["stop"], stored["stop"]) == typed["stop"]
    with pytest.raises(RedkilnError, match="a whole number from 16"):
        from_text(ROWS["context"], "many")


def test_preferences_have_full_paths_and_stay_out_of_the_engine(config, home, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(home / "me"))
    config.write_text('models_dir = "~/m"\nmodel_folders = "near"\ntheme = "nord"\n[keys]\nquit = "f10"')
    assert (preferences().models_dir, preferences().model_folders) == (str(home / "me" / "m"), (str(home / "near"),))
    assert layered_overrides([], {}) == {} and machine_settings({}) == Settings()
    with pytest.raises(RedkilnError, match="top of the config file"):
        parse_assignments(["theme=nord"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('model_dir = "x"', "Did you mean 'models_dir'"),
        ("idle_unload_minutes = 0", "minutes above 0"),
        ("model_folders = [1]", "a list of folders"),
        ('keys = "f1"', r"a table \[keys\]"),
        ('[models.x]\ntheme = "nord"', "of the whole app"),
    ],
)
def test_a_bad_preference_is_named(config, text, message):
    config.write_text(text)
    with pytest.raises(RedkilnError, match=message):
        preferences()


def test_a_log_is_followed_across_split_characters_and_rotation(tmp_path):
    tail = LogTail(path := tmp_path / "worker.log")
    assert tail.more() == ""
    path.write_bytes(b"old\n" * 10**5 + b"caf\xc3")
    assert (text := tail.more()).startswith("[earlier lines") and text.endswith("old\ncaf") and len(text) < 3 * 10**5
    with path.open("ab") as log:
        log.write(b"\xa9\n")
    assert tail.more() == "é\n"
    path.write_bytes(b"new\n")
    assert tail.more() == "new\n"

import os
from pathlib import Path

from redkiln.engine.hardware.cpu import OPENMP_WAITING

# As in a worker: with tests on every core, spinning threads would starve each other.
os.environ.update(OPENMP_WAITING)

import pytest
import torch
from filelock import FileLock

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    # Triton reads this as each kernel is defined, so all of them are imported here.
    os.environ["TRITON_INTERPRET"] = "1"
    import redkiln.engine.backends.triton.model  # noqa: F401
    from support.interpreter import speed_up_interpreter

    speed_up_interpreter()

from redkiln.app.library.hub.obtain import STARTER, obtain  # noqa: E402
from redkiln.engine.convert.shapes import SHAPES  # noqa: E402
from redkiln.engine.convert.synthetic import write_synthetic  # noqa: E402
from support.sysfs import build_sysfs  # noqa: E402

MODEL_CACHE = Path(__file__).parent.parent / "build" / "test-home"
LEFT_OUT = {"quick": {"slow", "exhaustive"}, "ci": {"exhaustive"}, "all": set()}


def pytest_addoption(parser):
    parser.addoption("--tier", choices=LEFT_OUT, help="By default `quick`, or `all` if tests are named.")


def pytest_collection_modifyitems(config, items):
    is_named = config.option.file_or_dir or config.option.keyword or config.option.markexpr
    left_out = LEFT_OUT[config.option.tier or ("all" if is_named else "quick")]
    dropped = {item for item in items if any(mark.name in left_out for mark in item.iter_markers())}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(scope="session", autouse=True)
def home_of_shared_fixtures(tmp_path_factory):
    """They are made before a test's `home`, and would write to the user's own data, several processes at once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REDKILN_HOME", str(tmp_path_factory.mktemp("shared-home")))
        yield


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Each test has user data of its own, and no interpreter unless it asks for `real_kernels`."""
    monkeypatch.setenv("REDKILN_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("REDKILN_OTHER_APPS", "off")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.delenv("REDKILN_SYSFS", raising=False)
    return tmp_path / "home"


@pytest.fixture
def real_kernels(home, monkeypatch):
    """The Triton kernels themselves: on the GPU if there is one, else in the interpreter."""
    if not ON_GPU:
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    return torch.device("cuda" if ON_GPU else "cpu")


@pytest.fixture(scope="session")
def smollm2():
    """SmolLM2-135M at Q8_0, pulled once and kept. REDKILN_TEST_SMOLLM2 names a copy for a machine with no network."""
    if given := os.environ.get("REDKILN_TEST_SMOLLM2"):
        return Path(given)
    MODEL_CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(MODEL_CACHE / "pull.lock"), pytest.MonkeyPatch.context() as patch:
        patch.setenv("REDKILN_HOME", str(MODEL_CACHE))
        *_, model = obtain(STARTER)
    return Path(model.path)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "tiny.gguf"
    write_synthetic(path, "tiny-llama", SHAPES["tiny-llama"], "Q8_0")
    return path


@pytest.fixture
def machine(home, tmp_path, monkeypatch):
    """Call it with cards from `support.sysfs` to make them this machine's."""

    def install(*cards):
        monkeypatch.setenv("REDKILN_SYSFS", str(tmp_path / "sys"))
        return build_sysfs(tmp_path / "sys", *cards)

    return install

import os
from pathlib import Path

import pytest


def pytest_runtest_setup(item):
    """A rehearsal of the GPU's tests has set up the emulation for the whole run."""
    has_gpu = Path("/dev/nvidiactl").exists() or "EMULATION_LIBRARY" in os.environ
    if item.get_closest_marker("gpu") and not has_gpu:
        pytest.skip("there is no NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither see nor fill the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NETKILN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NETKILN_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def shared():
    """The folder of third-party models and data that lies beside the checkout."""
    path = Path(__file__).resolve().parents[2] / "shared"
    if not (path / "models").is_dir():
        pytest.skip("the third-party models are not at ../shared")
    return path

import pytest

from flexspec.errors import warn_once
from tests.support.flexflow_cache import save_cacheable
from tests.support.models import edited_copy


@pytest.fixture(autouse=True)
def _fresh_warnings():
    warn_once.cache_clear()


@pytest.fixture(scope="package")
def sources(tmp_path_factory):
    """For each family that a cache can hold, a target and a partly wrong drafter."""
    folder = tmp_path_factory.mktemp("sources")
    found = {
        family: [save_cacheable(folder / f"{family}{n}", family, noise=n) for n in (0, 0.08)]
        for family in ("llama", "opt")
    }

    def say_only_valid_utf8(weights):
        weights["lm_head.weight"][3 + 128 : 3 + 256] = 0

    found["llama"] = [
        edited_copy(each, folder / f"valid-{each.name}", say_only_valid_utf8)
        for each in found["llama"]
    ]
    return found


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """An empty Hugging Face cache, with the hub out of reach and no FlexFlow cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("FF_CACHE_PATH", raising=False)
    return tmp_path / "hub"

"""Fetching and patching, against an index in a folder."""

import dataclasses
import hashlib
import os
import socket
import tarfile

import pytest

from wheels import backend, source
from wheels.cache import cache_root
from wheels.errors import BuildError
from wheels.settings import parse_settings

PATCH = "Why.\n\n--- a/src/file.cc\n+++ b/src/file.cc\n@@ -1,2 +1,2 @@\n one\n-{}\n+2\n"


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """A pinned archive that pip's configuration leads to."""
    (tmp_path / "file.cc").write_text("one\ntwo\n")
    index = tmp_path / "index" / "flexflow"
    index.mkdir(parents=True)
    path = index / source.PIN.file_name
    with tarfile.open(path, "w:gz") as tar:
        for name in ("src/file.cc", "docs/file.cc"):
            tar.add(tmp_path / "file.cc", f"flexflow/{name}")
    (index / "index.html").write_text(f'<a href="{path.name}">{path.name}</a>')
    (tmp_path / "pip.conf").write_text(
        f"[global]\nindex_url = {index.parent.as_uri()}\nextra-index-url =\nfind-links =\n"
    )
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    for name in ("PWD", "XDG_CONFIG_HOME", "XDG_CONFIG_DIRS"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("FLEXSPEC_BUILD_CACHE", str(tmp_path / "cache"))
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    monkeypatch.setattr(source, "PIN", dataclasses.replace(source.PIN, sha256=digest))
    return path


def test_the_archive_comes_through_pips_index_once(archive):
    content = archive.read_bytes()
    assert source.fetch(None).read_bytes() == content
    archive.unlink()
    assert source.fetch(None).read_bytes() == content


def test_a_download_with_the_wrong_hash_is_refused_and_not_kept(archive):
    content = archive.read_bytes()
    archive.write_bytes(b"something else")
    with pytest.raises(BuildError, match=r"sha256 hash is.*flexflow_source"):
        source.fetch(None)
    archive.write_bytes(content)
    assert source.fetch(None).read_bytes() == content


def test_without_an_index_the_error_names_the_offline_route(archive, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    with pytest.raises(BuildError, match=r"cannot download.*flexflow_source=PATH"):
        source.fetch(None)
    assert source.fetch(archive) == archive


@pytest.fixture
def under_uv(archive, monkeypatch, tmp_path):
    """uv runs the build. pip's configuration and the default index lead nowhere."""
    (tmp_path / "empty").mkdir()
    (tmp_path / "pip.conf").write_text("[global]\nno-index = yes\n")
    (tmp_path / "uv").mkdir()
    (tmp_path / "uv" / "uv.toml").write_text(f'index-url = "{(tmp_path / "empty").as_uri()}"')
    monkeypatch.setenv("UV", "uv")


@pytest.mark.usefixtures("under_uv")
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("UV_INDEX_URL", "{url}/index"),
        ("UV_DEFAULT_INDEX", "mirror={url}/index"),
        ("UV_INDEX", "{url}/empty ours={url}/index"),
        ("UV_EXTRA_INDEX_URL", "./index"),
        ("UV_FIND_LINKS", "{url}/empty,index/flexflow"),
        ("uv.toml", '\ufeff[[index]]\r\nurl = "{url}/index"\r\ndefault = true\r\n'),
        ("uv.toml", '[[index]]\nurl = "index/flexflow"\nformat = "flat"'),
        ("uv/uv.toml", '[pip]\nindex-url = "../index"'),
        ("pyproject.toml", '[[tool.uv.index]]\nurl = "{url}/index"'),
    ],
)
def test_the_archive_comes_through_uvs_index(archive, tmp_path, monkeypatch, name, value):
    with pytest.raises(BuildError, match="does not list it"):
        source.fetch(None)
    value = value.format(url=tmp_path.as_uri())
    if name.startswith("UV"):
        monkeypatch.setenv(name, value)
    else:
        (tmp_path / name).write_text(value)
    assert source.fetch(None).read_bytes() == archive.read_bytes()


def test_uv_without_settings_borrows_pips(archive, monkeypatch):
    monkeypatch.setenv("UV", "uv")
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    assert source.fetch(None).read_bytes() == archive.read_bytes()


@pytest.mark.usefixtures("under_uv")
def test_uv_offline_connects_to_nothing_but_reads_folders(archive, monkeypatch):
    monkeypatch.setenv("UV_OFFLINE", "1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("UV_INDEX_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        with pytest.raises(BuildError, match=r"offline is set\. .*flexflow_source=PATH"):
            source.fetch(None)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    monkeypatch.setenv("UV_FIND_LINKS", str(archive.parent))
    assert source.fetch(None).read_bytes() == archive.read_bytes()


def test_an_index_that_is_down_does_not_hide_the_next(archive, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", archive.parent.parent.as_uri())
        assert source.fetch(None).read_bytes() == archive.read_bytes()


@pytest.mark.usefixtures("under_uv")
def test_unreadable_settings_are_named(tmp_path):
    (tmp_path / "uv.toml").write_text("offline = true", "utf-16")
    with pytest.raises(BuildError, match=r"uv\.toml is not TOML in UTF-8"):
        source.fetch(None)


def test_relative_paths_start_at_the_shell_then_at_the_source(archive, tmp_path, monkeypatch):
    def found(text):
        return parse_settings({"flexflow_source": text}).flexflow_source

    monkeypatch.chdir(archive.parent)
    assert found(f"index/flexflow/{archive.name}") == found(archive.name) == archive
    assert found("my files/absent") == tmp_path / "my files/absent"
    monkeypatch.setenv("FLEXSPEC_BUILD_CACHE", "moved")
    assert cache_root() == tmp_path / "moved"


def test_a_downloader_is_required_only_for_a_download(archive):
    assert backend.get_requires_for_build_sdist({"cuda_arch": "89"}) == ["unearth>=0.17"]
    assert backend.get_requires_for_build_sdist({"flexflow_source": str(archive)}) == []
    source.fetch(None)
    assert backend.get_requires_for_build_sdist() == []


def test_a_bad_setting_stops_an_sdist_without_a_traceback(archive, tmp_path):
    with pytest.raises(SystemExit, match="Did you mean cuda_arch"):
        backend.get_requires_for_build_sdist({"cuda-arch": "89"})
    with pytest.raises(SystemExit, match="cuda must be 12 or 13"):
        backend.build_sdist(str(tmp_path), {"cuda": "11"})
    with pytest.raises(SystemExit, match="sha256 hash is"):
        backend.build_sdist(str(tmp_path), {"flexflow_source": __file__})


def test_a_patch_applies_or_names_itself(archive, tmp_path):
    patch = tmp_path / "01-digits.patch"
    patch.write_text(PATCH.format("two"))
    assert source.patched_files(archive, [patch]) == {"src/file.cc": b"one\n2\n"}
    patch.write_text(PATCH.format("three"))
    with pytest.raises(BuildError, match=r"01-digits\.patch does not apply"):
        source.patched_files(archive, [patch])

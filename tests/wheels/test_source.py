"""Fetching and patching, against an index in a folder."""

import dataclasses
import hashlib
import os
import tarfile

import pytest

from wheels import source
from wheels.errors import BuildError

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
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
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


def test_a_patch_applies_or_names_itself(archive, tmp_path):
    patch = tmp_path / "01-digits.patch"
    patch.write_text(PATCH.format("two"))
    assert source.patched_files(archive, [patch]) == {"src/file.cc": b"one\n2\n"}
    patch.write_text(PATCH.format("three"))
    with pytest.raises(BuildError, match=r"01-digits\.patch does not apply"):
        source.patched_files(archive, [patch])

"""The build cache under interruption and concurrency, with a stand-in for the slow compile."""

import os
import signal
import subprocess
import sys
import time

import pytest

from tests.support.process import CHECKOUT
from tests.wheels.test_variant import make_toolkit
from wheels import backend
from wheels.cache import prune, read_tree, write_tree
from wheels.matrix import MATRIX

BUILD = """
import sys
from wheels import engine, settings, source, variant
source.fetch = lambda local: None
source.patched_files = lambda *_: dict.fromkeys(engine._LICENCES.values(), b"licence")
chosen = settings.parse_settings({"cuda_arch": sys.argv[1]})
print(engine.EngineBuild(variant.choose_variant(chosen), chosen).build())
"""
# The library is half written until the test opens the gate.
NINJA = """#!/bin/sh
objects=${1#-C}; mkdir -p "$objects"
echo start >> "$SCENE/log"; printf half > "$objects/libflexspec_engine.so"
until [ -e "$SCENE/gate" ]; do sleep 0.05; done
printf whole > "$objects/libflexspec_engine.so"; echo end >> "$SCENE/log"
"""


class Scene:
    def __init__(self, folder):
        self.folder, self.builds = folder, []
        make_toolkit(folder / "cuda", "13.0.88", ["include/cublas_v2.h", "lib64/libcublas.so.13"])
        for name, script in {"cmake": "#!/bin/sh\n", "ninja": NINJA}.items():
            (folder / name).write_text(script)
            (folder / name).chmod(0o755)
        (folder / "log").touch()

    def build(self, arch="89"):
        variables = {
            "SCENE": str(self.folder),
            "CUDA_HOME": str(self.folder / "cuda"),
            "FLEXSPEC_BUILD_CACHE": str(self.folder / "cache"),
            "PATH": f"{self.folder}:{os.environ['PATH']}",
        }
        self.builds.append(
            subprocess.Popen(
                [sys.executable, "-c", BUILD, arch],
                cwd=CHECKOUT,
                env=os.environ | variables,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        )
        return self.builds[-1]

    def log(self):
        return (self.folder / "log").read_text().split()

    def wait_until_compiling(self):
        while not self.log():
            assert self.builds[0].poll() is None
            time.sleep(0.05)

    def finish(self):
        (self.folder / "gate").touch()
        for build in self.builds:
            build.communicate(timeout=60)
        return [file.read_text() for file in self.folder.glob("cache/engines/*/*.so")]


@pytest.fixture
def scene(tmp_path):
    yield Scene(tmp_path)
    (tmp_path / "gate").touch()


@pytest.mark.parametrize(("second_arch", "compiles"), [("89", 1), ("90", 2)])
def test_concurrent_builds_take_turns_and_share(scene, second_arch, compiles):
    first = scene.build()
    scene.wait_until_compiling()
    second = scene.build(second_arch)
    assert "waiting for another build" in second.stdout.readline()
    assert scene.finish() == ["whole"] * compiles
    assert (first.returncode, second.returncode) == (0, 0)
    assert scene.log() == ["start", "end"] * compiles


def test_a_killed_build_publishes_nothing_and_the_next_one_works(scene):
    first = scene.build()
    scene.wait_until_compiling()
    os.killpg(first.pid, signal.SIGKILL)
    first.wait()
    assert not (scene.folder / "cache" / "engines").exists()
    scene.build()
    assert scene.finish() == ["whole"]


def test_compilers_that_outlive_a_killed_build_keep_the_lock(scene):
    first = scene.build()
    scene.wait_until_compiling()
    first.kill()
    first.wait()
    assert "waiting for another build" in scene.build().stdout.readline()
    assert scene.finish() == ["whole"]
    assert scene.log() == ["start", "end"] * 2


def make_entries(folder, days_unused):
    for name, days in days_unused.items():
        write_tree(folder / name, {"file": b""})
        os.utime(folder / name, (time.time() - days * 86400,) * 2)


def test_pruning_spares_what_is_recent_and_what_is_not_ours(tmp_path):
    kept = {"a" * 16: 0.1, "b" * 16: 0.9, ".partial-running": 0, "my notes": 900}
    make_entries(tmp_path, kept | {"c" * 16: 2, ".partial-killed": 2})
    prune(tmp_path, keep=1)
    assert {entry.name for entry in tmp_path.iterdir()} == set(kept)


def test_a_build_prunes_the_cache_and_keeps_what_it_used(scene, monkeypatch):
    scene.build()
    scene.finish()
    cache = scene.folder / "cache"
    used = {kind: next((cache / kind).iterdir()) for kind in ("engines", "work")}
    others = {f"{days:016x}": days for days in range(2, 22)}
    for kind, entry in used.items():
        make_entries(cache / kind, others)
        os.utime(entry, (0, 0))

    monkeypatch.setenv("CUDA_HOME", str(scene.folder / "cuda"))
    monkeypatch.setenv("FLEXSPEC_BUILD_CACHE", str(cache))
    monkeypatch.setenv("_FLEXSPEC_VARIANT", "")
    monkeypatch.setattr(backend, "_pybind11_file", scene.folder.joinpath)
    monkeypatch.setattr(backend.scikit, "build_wheel", lambda *_: "wheel")
    backend.build_wheel(str(scene.folder), {"cuda_arch": "89"})

    for kind, count in {"engines": 16, "work": 2}.items():
        left = {entry.name for entry in (cache / kind).iterdir()}
        assert left == {used[kind].name, *list(others)[: count - 1]}


def test_the_cache_keeps_a_whole_release():
    assert len(MATRIX.archs) * len(MATRIX.cuda) <= backend.KEPT_ENGINES
    assert len(MATRIX.cuda) <= backend.KEPT_WORK_FOLDERS


def test_syncing_touches_only_what_changed(tmp_path):
    write_tree(tmp_path, {"a/same": b"1", "changed": b"2", "gone": b"3"})
    os.utime(tmp_path / "a/same", (0, 0))
    wanted = {"a/same": b"1", "changed": b"4", "b/new": b"5"}
    write_tree(tmp_path, wanted)
    assert read_tree(tmp_path) == wanted
    assert (tmp_path / "a/same").stat().st_mtime == 0

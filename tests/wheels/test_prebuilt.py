"""From python -m wheels to a fresh environment that has no compiler."""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from flexspec.system.build_record import read_build_record
from flexspec.system.gpus import Driver, Gpu
from flexspec.system.prebuilt import WHEEL_ARCHS, label_for
from tests.device import compile_kernel
from tests.device.install import Card, environment
from tests.support import reference
from tests.support.process import CHECKOUT, run, succeed
from tests.test_llm import PROMPT
from wheels import binaries, inspection
from wheels.__main__ import main
from wheels.building import variants_for
from wheels.matrix import MATRIX
from wheels.names import WheelName
from wheels.repair import repair

ENGINE = "flexspec_native/libflexspec_engine.so"


@pytest.fixture(scope="module")
def dist(tmp_path_factory, engine_arch):
    folder = tmp_path_factory.mktemp("dist with a space")
    wheels = [sys.executable, "-m", "wheels"]
    succeed(*wheels, "build", "--arch", f"{engine_arch},none", "--output", folder, cwd=CHECKOUT)
    succeed(*wheels, "index", "--wheels", folder, cwd=CHECKOUT)
    return folder


@pytest.fixture
def wheel(dist):
    return next(dist.glob("*+cu*.whl"))


def bare(card, folder):
    """Only the emulated card knows where a compiler is."""
    variables = {k: v for k, v in environment(card).items() if not k.startswith(("CUDA_", "CXX"))}
    return variables | {"PATH": str(folder / "bin"), "PYTHONPATH": ""}


@pytest.mark.network
@pytest.mark.emulated
def test_doctors_command_installs_a_wheel_that_runs_on_its_card_only(
    dist, wheel, engine_arch, tiny, tmp_path
):
    fresh = tmp_path / "fresh"
    succeed(sys.executable, "-m", "venv", fresh)
    card = Card(engine_arch, cuda=(13, 0) if read_build_record().cuda_major == 13 else (12, 8))
    variables, python = bare(card, fresh), fresh / "bin/python"
    doctor = [python, "-m", "flexspec", "doctor", "--json", "--index", dist / "index"]
    report = json.loads(run(*doctor, cwd=CHECKOUT, env=variables).stdout)
    [facts] = [check["facts"] for check in report["checks"] if check["name"] == "wheel"]
    assert facts["variant"] == WheelName.of(wheel).label
    succeed(*shlex.split(facts["command"]), cwd=tmp_path, env=variables)

    script = (
        f"import flexspec; result = flexspec.generate({PROMPT}, model={str(tiny())!r}, "
        "backend='flexflow', dtype='float32', max_new_tokens=8); print(result.token_ids)"
    )
    done = succeed(python, "-c", script, cwd=tmp_path, env=variables)
    assert json.loads(done.stdout) == reference.greedy(tiny(), PROMPT, 8)
    refused = run(python, "-c", script, cwd=tmp_path, env=bare(Card(75), fresh))
    message = rf"built for sm_{engine_arch}.* is sm_75.*doctor --index.*cuda_arch=75$"
    assert refused.returncode == 1
    assert re.search(message, refused.stderr)


@pytest.mark.network
@pytest.mark.parametrize("installer", ["pip", "uv pip"])
def test_installers_take_each_variant_from_its_index_and_check_its_hash(dist, tmp_path, installer):
    def install(index, label, target):
        only_ours = ["--no-deps", "--no-cache-dir", "--index-url", (index / label).as_uri()]
        command = [*installer.split(), "install", *only_ours, "--target", tmp_path / target]
        variables = {k: v for k, v in os.environ.items() if not k.startswith(("PIP_", "UV_"))}
        variables["PIP_CONFIG_FILE"] = os.devnull
        return run(sys.executable, "-m", *command, "flexspec", cwd=tmp_path, env=variables)

    for label in (WheelName.of(each).label for each in dist.glob("*.whl")):
        assert install(dist / "index", label, label).returncode == 0
        assert (tmp_path / label / f"flexspec-0.1.0+{label}.dist-info").is_dir()
        assert (tmp_path / label / ENGINE).exists() == (label != "cpu")

    main(["index", "--wheels", str(dist), "--output", str(tmp_path / "index"), "--no-inspect"])
    [served] = (tmp_path / "index/cpu/flexspec").glob("*.whl")
    digest = hashlib.sha256(served.read_bytes()).hexdigest()
    assert f"#sha256={digest}" in served.with_name("index.html").read_text()
    if installer == "pip":  # uv checks hashes from a lock file only
        served.write_bytes(served.read_bytes() + b"\0")
        assert "DO NOT MATCH THE HASHES" in install(tmp_path / "index", "cpu", "bad").stderr


def changed(wheel, folder, name=None, edit=None):
    """A copy under another name, or with `edit` applied to its files."""
    with zipfile.ZipFile(wheel) as archive:
        files = {member: archive.read(member) for member in archive.namelist()}
    old, new = (WheelName.of(wheel.with_name(n)).version for n in (wheel.name, name or wheel.name))
    files = {member.replace(old, new): content for member, content in files.items()}
    if edit:
        edit(files)
    with zipfile.ZipFile(folder / (name or wheel.name), "w") as archive:
        for member, content in files.items():
            archive.writestr(member, content)
    return folder / (name or wheel.name)


@pytest.mark.network
def test_a_mislabelled_wheel_is_refused_on_every_count(wheel, engine_arch, tmp_path):
    major = WheelName.of(wheel).cuda_major
    other = 25 - major
    name = f"flexspec-0.1.0+cu{other}.sm75-cp311-cp311-linux_x86_64.whl"
    found = "\n".join(inspection.problems(changed(wheel, tmp_path, name)))
    for expected in [
        rf"cubins for \[{engine_arch}\], and its tag says \[75\]",
        rf"build record has the archs \[{engine_arch}\]",
        rf"links \['libcublas.so.{major}'.*should link \['libcublas.so.{other}'",
        rf"depends on .*>={major}.*should on .*>={other}",
        "platform is linux_x86_64",
        "the limit is 15,000,000",  # the copy is not compressed
    ]:
        assert re.search(expected, found)


@pytest.mark.network
def test_a_careless_build_is_refused_on_every_count(wheel, tmp_path):
    source, library = tmp_path / "careless.cc", tmp_path / "careless.so"
    source.write_text(
        "char const* where = __FILE__; int f(long x) { return __builtin_popcountl(x); }"
    )
    flags = ["-O2", "-shared", "-fPIC", "-march=haswell", "-Wl,-rpath,/opt/cuda/lib"]
    subprocess.run(["g++", *flags, source, "-o", library], check=True)
    assert binaries.build_paths(library) == {str(source), "/opt/cuda/lib"}

    def spoil(files):
        record = json.loads(files["flexspec_native/build.json"])
        files["flexspec_native/build.json"] = json.dumps(record | {"compiler": "", "patches": []})
        files[ENGINE] = files["flexspec.libs/libcublas-1a2b.so.13"] = library.read_bytes()

    spoilt = changed(wheel, tmp_path, edit=spoil)
    with pytest.raises(SystemExit) as stopped:
        main(["inspect", str(spoilt), str(source)])
    for expected in [
        "bundles flexspec.libs/libcublas-1a2b.so.13",
        "build record has no compiler, patches",
        "cubins for [], and its tag",
        "names 2 path(s) of its build",
        "needs a newer processor for popcnt",
        "careless.cc is not named as a variant",
    ]:
        assert expected in stopped.value.code


@pytest.mark.network
def test_repair_drops_the_search_path_that_condas_compilers_add(wheel, tmp_path):
    def add_search_path(files):
        (library := tmp_path / "engine.so").write_bytes(files[ENGINE])
        patchelf = Path(sys.executable).with_name("patchelf")
        succeed(patchelf, "--set-rpath", "/opt/conda/lib", library)
        files[ENGINE] = library.read_bytes()

    repaired = repair(changed(wheel, tmp_path, edit=add_search_path), tmp_path / "repaired")
    with zipfile.ZipFile(repaired) as archive:
        assert b"/opt/conda" not in archive.read(ENGINE)


@pytest.mark.network
def test_our_reading_of_fat_binaries_agrees_with_cuobjdump(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        library = tmp_path / archive.extract(ENGINE, tmp_path)
    listed = compile_kernel.cuobjdump("-lelf", library).count(".cubin")
    assert binaries.cubin_archs(library) == [compile_kernel.cubin_archs(library)] * listed


def fake_wheel(folder, version):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"flexspec-{version}-py3-none-any.whl", "w") as archive:
        archive.writestr(f"flexspec-{version}.dist-info/METADATA", "Requires-Python: >=3.11\n")


def test_an_index_keeps_earlier_releases_and_refuses_strays(tmp_path):
    def index(folder, flags=("--no-inspect",)):
        places = ["--wheels", str(tmp_path / folder), "--output", str(tmp_path / "site")]
        main(["index", *places, *flags])
        return (tmp_path / "site/cpu/flexspec/index.html").read_text()

    fake_wheel(tmp_path / "old", "0.1.0+cpu")
    fake_wheel(tmp_path / "new", "0.2.0+cpu")
    with pytest.raises(SystemExit, match="is not fit to publish"):
        index("old", flags=())
    index("old")
    page = index("new")
    assert re.findall(r'href="flexspec-([^-]+)', page) == ["0.1.0%2Bcpu", "0.2.0%2Bcpu"]
    assert 'data-requires-python="&gt;=3.11"' in page
    fake_wheel(tmp_path / "new", "0.3.0+cpu")
    (tmp_path / "new/flexspec-0.4.0+cpu-py3-none-any.whl").write_text("cut short")
    for folder, message in [("new", "is damaged"), ("nowhere", "has no wheels")]:
        with pytest.raises(SystemExit, match=message):
            index(folder)
    assert len(list((tmp_path / "site").rglob("*.whl"))) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--arch 89,abc", "(?s)'abc' is not a GPU architecture.*as in --arch 89"),
        ("--arch 89,999", "cannot compile for cuda_arch=999"),
        ("--arch ,", "at least one arch"),
        ("--arch none --python 2.5", "no Python named 2.5"),
    ],
)
def test_a_mistake_is_refused_before_anything_builds(tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        main(["build", *flags.split(), "--output", str(tmp_path / "dist")])
    assert not (tmp_path / "dist").exists()


def test_every_variant_of_the_table_is_one_that_doctor_names(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    named = [label_for(Driver(13, [Gpu("card", arch)])) for arch in MATRIX.archs]
    assert list(variants_for("all", "13")) == [*named, label_for(None)]
    assert list(WHEEL_ARCHS) == MATRIX.archs


@pytest.mark.parametrize(
    ("arch", "cuda", "label"),
    [
        (89, (12, 8), "cu12.sm89"),
        (89, (14, 0), "cu13.sm89"),
        (87, (12, 0), "cu12.sm86"),
        (103, (13, 0), "cu13.sm100"),
        (120, (12, 8), "cu12.sm120"),
        (120, (12, 4), None),
        (89, (11, 8), None),
        (70, (12, 8), None),
        (61, (12, 8), "cpu"),
        (110, (13, 0), None),
    ],
)
def test_the_variant_for_a_card_and_its_driver(arch, cuda, label):
    assert label_for(Driver(cuda[0], [Gpu("card", arch)], cuda[1])) == label

"""The workflows' own shell lines and cibuildwheel's test, outside GitHub and its containers."""

import functools
import http.server
import itertools
import json
import os
import shlex
import sys
import threading
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
import yaml

from tests.support.process import CHECKOUT, run, succeed
from tests.wheels import smoke
from wheels.errors import BuildError
from wheels.index import write_index
from wheels.matrix import MATRIX
from wheels.release import project_version, relink

PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
VERSION = project_version()
PLATFORM = "manylinux_2_27_x86_64.manylinux_2_28_x86_64"


def jobs(workflow):
    return yaml.safe_load((CHECKOUT / ".github/workflows" / f"{workflow}.yml").read_text())["jobs"]


class Runner:
    """A folder in which a job's shell steps run, with a python3 that has no packages."""

    def __init__(self, folder):
        self.folder, self._programs = folder, folder / "bin"
        self._programs.mkdir()
        self.program("python3", f'exec {shlex.quote(sys.executable)} -S "$@"')
        self.program("gh", "exit 1")

    def program(self, name, script):
        (self._programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (self._programs / name).chmod(0o755)

    def run(self, job, **variables):
        """The last step that ran, which is the first that failed."""
        base = {"PATH": f"{self._programs}:{os.defpath}", "PYTHONPATH": str(CHECKOUT)}
        for step in (step for step in job["steps"] if "run" in step):
            environment = base | step.get("env", {}) | variables
            done = run(
                "bash", "-eo", "pipefail", "-c", step["run"], cwd=self.folder, env=environment
            )
            if done.returncode:
                break
        return done


@pytest.fixture
def runner(tmp_path):
    return Runner(tmp_path)


def test_the_plan_is_the_table_and_needs_the_versions_tag(runner):
    plan = functools.partial(runner.run, jobs("release")["plan"], GITHUB_OUTPUT="output")
    for tag in [VERSION, f"v{VERSION}.1", "v$(touch ran)", "--help"]:
        done = plan(GITHUB_REF_NAME=tag)
        assert done.returncode
        assert f"{tag!r}, but the version in pyproject.toml needs 'v{VERSION}'" in done.stderr
    assert os.listdir(runner.folder) == ["bin"]

    assert plan(GITHUB_REF_NAME=f"v{VERSION}").returncode == 0
    name, _, value = (runner.folder / "output").read_text().partition("=")
    assert (name, json.loads(value)) == ("matrix", {"label": list(MATRIX.engines)})


def test_the_release_installs_the_cibuildwheel_that_is_tested():
    [tested] = (r for r in PROJECT["project"]["optional-dependencies"]["dev"] if "cibuild" in r)
    assert {"run": f'pip install "{tested}"'} in jobs("release")["engine"]["steps"]


def test_nothing_is_published_before_every_check():
    release = jobs("release")

    def earlier(name):
        needs = release[name].get("needs", [])
        needs = [needs] if isinstance(needs, str) else needs
        return set(needs).union(*map(earlier, needs))

    assert earlier("publish") == set(release) - {"publish", "index"}
    assert earlier("inspect") >= {"engine", "cpu-and-sdist"}
    assert "publish" in earlier("index")


def test_a_release_must_be_whole_and_every_wheel_is_inspected(runner):
    dist = runner.folder / "dist"
    dist.mkdir()
    wheels = [f"flexspec-{VERSION}+cpu-py3-none-any.whl"] + [
        f"flexspec-{VERSION}+cu{cuda.major}.sm{arch}-{python}-{python}-{PLATFORM}.whl"
        for cuda, arch, python in itertools.product(MATRIX.cuda, MATRIX.archs, MATRIX.python_tags)
    ]
    for name in [*wheels, f"flexspec-{VERSION}.tar.gz"]:
        (dist / name).touch()
    done = runner.run(jobs("release")["inspect"])
    assert done.returncode
    assert all(f"{name} is not fit to publish" in done.stderr for name in wheels)

    wrong = [
        wheels[1].replace(PLATFORM, "linux_x86_64"),
        wheels[2].replace(VERSION, "0.0.1"),
        wheels[3].replace(PLATFORM, "manylinux_2_34_x86_64"),
    ]
    (dist / wheels[1]).rename(dist / wrong[0])
    (dist / wheels[2]).rename(dist / wrong[1])
    (dist / wrong[2]).touch()
    (dist / f"flexspec-{VERSION}.tar.gz").unlink()
    done = runner.run(jobs("release")["inspect"])
    assert done.returncode
    missing = [f"flexspec-{VERSION}.tar.gz"]
    missing += [name.replace(PLATFORM, "manylinux*_x86_64") for name in wheels[1:3]]
    assert sorted(line.strip() for line in done.stderr.splitlines()[1:]) == sorted(
        [f"missing: {name}" for name in missing] + [f"extra: {name}" for name in wrong]
    )


def save_wheel(folder, version):
    folder.mkdir(parents=True, exist_ok=True)
    wheel, info = folder / f"flexspec-{version}-py3-none-any.whl", f"flexspec-{version}.dist-info"
    with zipfile.ZipFile(wheel, "w") as archive:
        fields = f"Metadata-Version: 2.1\nName: flexspec\nVersion: {version}\n"
        archive.writestr(f"{info}/METADATA", fields)
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
    return wheel


@pytest.fixture
def server(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_the_published_index_has_no_wheels_and_serves_every_release(runner, server):
    downloads = runner.folder / "owner/name/releases/download"
    old, new, _ = (
        save_wheel(downloads / f"v{version}", f"{version}+{label}")
        for version, label in [("0.1.0", "cpu"), ("0.2.0", "cpu"), ("0.2.0", "cu13.sm89")]
    )
    runner.program(
        "gh",
        f"""releases={shlex.quote(str(downloads))}
        [ "$1" != api ] || exec ls "$releases"
        for tag; do :; done
        mkdir -p dist && cp "$releases/$tag"/*.whl dist""",
    )
    done = runner.run(
        jobs("index")["index"], GITHUB_SERVER_URL=server, GITHUB_REPOSITORY="owner/name"
    )
    assert done.returncode == 0, done.stderr
    assert {file.suffix for file in runner.folder.glob("dist/index/*/flexspec/*")} == {".html"}

    def download(requirement):
        pip = [sys.executable, "-m", "pip", "--isolated", "download", "--no-deps", "--no-cache-dir"]
        options = ["--disable-pip-version-check", "--index-url", f"{server}/dist/index/cpu"]
        only_this_index = {"PIP_CONFIG_FILE": os.devnull}
        return run(*pip, *options, requirement, cwd=runner.folder, env=only_this_index)

    assert download("flexspec==0.1.0").returncode == 0
    assert (runner.folder / old.name).read_bytes() == old.read_bytes()
    new.write_bytes(new.read_bytes() + b"\0")
    assert "DO NOT MATCH THE HASHES" in download("flexspec").stderr


def test_relinking_deletes_nothing_unless_every_wheel_has_a_link(tmp_path):
    with pytest.raises(BuildError, match="has no wheels"):
        relink(tmp_path, "https://example.invalid")
    write_index([save_wheel(tmp_path / "dist", "0.1.0+cpu")], tmp_path)
    project = tmp_path / "cpu" / "flexspec"
    save_wheel(project, "0.2.0+cpu")
    before = {file: file.read_bytes() for file in project.iterdir()}
    with pytest.raises(BuildError, match=r"0\.2\.0\+cpu.* is not in the index"):
        relink(tmp_path, "https://example.invalid")
    assert {file: file.read_bytes() for file in project.iterdir()} == before


@pytest.fixture
def wheel_test(engine_arch, tmp_path):
    """cibuildwheel's test command, with this environment in the place of the one that it makes."""

    def run_for(version, **variables):
        wheel = f"flexspec-{version}-cp311-cp311-{PLATFORM}.whl"
        command = PROJECT["tool"]["cibuildwheel"]["test-command"]
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        command = command.format(project=shlex.quote(str(CHECKOUT)), wheel=wheel)
        return run("sh", "-c", command, cwd=tmp_path, env=os.environ | {"PATH": path} | variables)

    return run_for


@pytest.mark.emulated
def test_cibuildwheels_test_passes_the_installed_wheel_and_no_other(wheel_test, engine_arch):
    done = wheel_test(metadata.version("flexspec"))
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith(f"decodes correctly on an emulated sm_{engine_arch}\n")

    done = wheel_test("0.0.1+cu13.sm120")
    assert done.returncode
    assert "0.0.1+cu13.sm120 is not what is installed" in done.stderr


@pytest.mark.emulated
def test_cibuildwheels_test_fails_when_torch_does_the_decoding(wheel_test):
    done = wheel_test(metadata.version("flexspec"), CUDA_VISIBLE_DEVICES="")
    assert done.returncode
    modes = ["incr", "sequence", "tree"]
    assert done.stderr.splitlines() == [f"{mode} did not run on the engine" for mode in modes]


def test_cibuildwheels_test_ignores_the_checkouts_package(tmp_path):
    (tmp_path / "flexspec").mkdir()
    (tmp_path / "flexspec" / "__init__.py").write_text("raise SystemExit('the checkout')")
    done = succeed(*smoke.INSTALLED, "--version", cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)})
    assert done.stdout.startswith("flexspec ")


def test_cibuildwheels_test_reports_wrong_tokens_and_the_images_libraries():
    attempt = {"library": "libcublas.so.12", "source": "toolkit", "outcome": smoke.LOADED}
    passed = {"status": "ok", "facts": {"backend": "flexflow"}}
    checks = [
        {"name": "libraries", "status": "ok", "facts": {"attempts": [attempt]}},
        {"name": "incr", **passed},
        {"name": "sequence", **passed},
        {"name": "tree", **passed, "status": "fail", "summary": "they differ", "details": ["got"]},
    ]
    assert list(smoke.problems({"checks": checks})) == [
        "tree: they differ\n  got",
        "libcublas.so.12 came from the toolkit, not from a dependency",
    ]

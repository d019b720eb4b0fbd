import sys

from tests.support.process import CHECKOUT, run, succeed

OPEN = "import sys; from flexspec.system import loader; sys.path.insert(0, sys.argv[1]);"


def make_library(folder, soname, *needed):
    folder.mkdir(parents=True, exist_ok=True)
    links = ["-Wl,--no-as-needed", *(folder / name for name in needed)]
    compile_ = ["g++", "-shared", f"-Wl,-soname,{soname}", "-o", folder / soname, *links]
    succeed(*compile_, "-x", "c++", "/dev/null")


def test_libraries_are_found_in_a_wheel_with_no_search_path(tmp_path):
    folder = tmp_path / "nvidia" / "cu99" / "lib"
    make_library(folder, "libcublasLt.so.99")
    make_library(folder, "libcublas.so.99", "libcublasLt.so.99")
    script = OPEN + "loader._open(['libcublasLt.so.99', 'libcublas.so.99'], 99);"
    script += "print(open('/proc/self/maps').read())"
    done = succeed(sys.executable, "-c", script, tmp_path, cwd=CHECKOUT)
    assert f"{folder}/libcublas.so.99" in done.stdout


def test_a_missing_library_names_the_command_that_adds_it(tmp_path):
    script = OPEN + "loader._open(['libcudart.so.99'], 99)"
    done = run(sys.executable, "-c", script, tmp_path, cwd=CHECKOUT)
    assert "cannot load libcudart.so.99" in done.stderr
    assert "pip install 'nvidia-cuda-runtime>=99,<100'" in done.stderr

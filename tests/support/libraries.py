"""Stand-ins for native libraries, and for installs that have gone wrong."""

import json
import os
import sys
import sysconfig
import textwrap
from importlib.machinery import EXTENSION_SUFFIXES

from flexspec.system.build_record import RECORD_NAME, native_folder

from .process import CHECKOUT, run, succeed


def make_library(folder, soname, *needed, source="", flags=()):
    folder.mkdir(parents=True, exist_ok=True)
    links = ["-Wl,--no-as-needed", *(folder / name for name in needed)]
    compile_ = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{soname}", "-o", folder / soname]
    succeed(*compile_, *flags, *links, "-x", "c", "-", input=source)
    return folder / soname


def make_itt_extension(folder):
    """The module `_C`, which like conda's torch calls Intel's functions and links no provider."""
    source = """
        #include <Python.h>
        int iJIT_NotifyEvent(int, void*), iJIT_IsProfilingActive(void), iJIT_GetNewMethodID(void);
        static PyObject* call(PyObject* module, PyObject* nothing) {
          int event = iJIT_NotifyEvent(2, NULL);
          return Py_BuildValue("iii", event, iJIT_IsProfilingActive(), iJIT_GetNewMethodID());
        }
        static PyMethodDef methods[] = {{"call", call, METH_NOARGS}, {NULL}};
        static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", NULL, -1, methods};
        PyMODINIT_FUNC PyInit__C(void) { return PyModule_Create(&definition); }
    """
    flags = [f"-I{sysconfig.get_path('include')}"]
    return make_library(folder, f"_C{EXTENSION_SUFFIXES[0]}", source=source, flags=flags)


def make_package(site, name, source):
    (site / name).mkdir(parents=True, exist_ok=True)
    (site / name / "__init__.py").write_text(textwrap.dedent(source))
    return site / name


def copy_native(site, **record):
    """The installed engine under `site`, with these changes to its build record."""
    installed = native_folder()
    folder = make_package(site, "flexspec_native", "")
    for file in installed.glob("*.so"):
        (folder / file.name).symlink_to(file)
    original = json.loads((installed / RECORD_NAME).read_bytes())
    (folder / RECORD_NAME).write_text(json.dumps(original | record))
    return folder


def cut_short(file):
    content = file.read_bytes()
    file.unlink()  # it may be a link to the installed one
    file.write_bytes(content[: len(content) // 2])


def with_path(environment, *sites):
    paths = [*map(str, sites), environment.get("PYTHONPATH")]
    return {**environment, "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def python(script, *arguments, env=None, check=True):
    command = [sys.executable, "-c", textwrap.dedent(script), *arguments]
    return (succeed if check else run)(*command, cwd=CHECKOUT, env=env)

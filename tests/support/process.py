"""Each engine test gets a process, which has its own cards, and starts Legion at most once."""

import functools
import multiprocessing
import os
import subprocess
import sys
import tempfile

from wheels.source import CHECKOUT

from . import child


class Process:
    def __init__(self, environment):
        self._connection, theirs = multiprocessing.Pipe()
        self._stdout, self._stderr = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self._child = subprocess.Popen(
            [sys.executable, "-m", "tests.support.child", str(theirs.fileno())],
            cwd=CHECKOUT,
            env=environment,
            pass_fds=[theirs.fileno()],
            stdout=self._stdout,
            stderr=self._stderr,
        )
        theirs.close()

    def call(self, function, *arguments, hold=False, **options):
        self._connection.send((function, arguments, options, hold))
        try:
            succeeded, result = self._connection.recv()
        except EOFError:
            raise AssertionError(f"the engine's process died:\n{_read(self._stderr)}") from None
        if not succeeded:
            raise result
        return result

    def make(self, function, *arguments, **options):
        """Proxies for what `function` returns, which stays in the child."""
        return [_Proxy(self, i) for i in self.call(function, *arguments, hold=True, **options)]

    def close(self):
        """Every test also shows that the engine is silent and shuts down cleanly."""
        self._connection.close()
        try:
            status = self._child.wait(timeout=60)
        finally:
            self._child.kill()
        with self._stdout, self._stderr:
            assert (status, _read(self._stdout)) == (0, ""), _read(self._stderr)


class ThisProcess:
    """The same interface, for the torch backend."""

    def call(self, function, *arguments, **options):
        return function(*arguments, **options)

    def make(self, function, *arguments, **options):
        result = function(*arguments, **options)
        return result if isinstance(result, list) else [result]


class _Proxy:
    def __init__(self, process, index):
        self._process, self._index = process, index

    def __reduce__(self):
        """As an argument of a call, it arrives as the object itself."""
        return child.held_object, (self._index,)

    def __getattr__(self, method):
        return functools.partial(self._process.call, (self._index, method))


def _read(file):
    file.seek(0)
    return file.read().decode(errors="replace")[-3000:]


def python_path(environment):
    """The checkout, then what is there already: the GPU check installs into such folders."""
    return os.pathsep.join(filter(None, [str(CHECKOUT), environment.get("PYTHONPATH")]))


def run(*command, timeout=600, **options):
    command = [str(part) for part in command]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def succeed(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done

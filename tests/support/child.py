"""The far side of `Process`: runs the calls that it is sent. It never imports torch."""

import sys
from multiprocessing.connection import Connection

from flexspec import backends
from flexspec.checkpoints import Checkpoint


def open_models(backend, *folders, dtype="float32", **options):
    job = backends.Job([Checkpoint(str(folder)) for folder in folders], dtype, **options)
    return backends.load(backends.choose(backend, job), job).models


held = []


def held_object(index):
    return held[index]


def serve(connection):
    while True:
        try:
            function, arguments, options, hold = connection.recv()
        except EOFError:
            return
        try:
            if isinstance(function, tuple):
                function = getattr(held[function[0]], function[1])
            result = function(*arguments, **options)
            if hold:
                first = len(held)
                held.extend(result if isinstance(result, list) else [result])
                result = range(first, len(held))
            connection.send((True, result))
        except Exception as error:
            connection.send((False, error))


if __name__ == "__main__":
    from tests.support import child  # under the name that pickles use

    child.serve(Connection(int(sys.argv[1])))

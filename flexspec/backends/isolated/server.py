"""The child's side: loads the job, and computes what the parent's models have checked."""

import contextlib
import logging
import pickle
from dataclasses import replace
from multiprocessing.connection import Connection

from ...system import itt
from ..job import Loaded
from ..seam import Model, Scores
from .messages import Answer, Compaction, Failure, Load, Notice, Pass, Traits


class _Notices(logging.Handler):
    """The user's logging is set up in the parent."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(logging.WARNING)
        self._connection = connection

    def emit(self, record: logging.LogRecord) -> None:
        self._connection.send(Notice(record.getMessage().removeprefix("flexspec: ")))


class _Server:
    def __init__(self) -> None:
        self._models: list[Model] = []
        # By model and slot. A failed compaction is raised by the slot's next pass.
        self._spoilt: dict[tuple[int, int], Exception] = {}

    def answer(self, pickled: bytes) -> Answer | Failure:
        try:
            *compactions, request = pickle.loads(pickled)
            for compaction in compactions:
                self._compact(compaction)
            return Answer(self._load(request) if isinstance(request, Load) else self._run(request))
        except Exception as error:
            is_memory_error = any(isinstance(error, model.memory_errors) for model in self._models)
            return Failure.of(error, is_memory_error)

    def _load(self, request: Load) -> tuple[Loaded, list[Traits]]:
        loaded = request.loader(request.job)
        self._models = loaded.models
        traits = [
            Traits(each.name, each.vocab_size, each.max_length, each.pays_for_each_leaf, each.block)
            for each in loaded.models
        ]
        return replace(loaded, models=[], shared_through=None, process=None), traits

    def _compact(self, compaction: Compaction) -> None:
        model, slot, committed, path = compaction
        if not committed + len(path):
            self._spoilt.pop((model, slot), None)
        try:
            self._models[model]._compact(slot, committed, path)
        except Exception as error:
            self._spoilt[model, slot] = error

    def _run(self, request: Pass) -> list[Scores]:
        for work in request.works:
            if error := self._spoilt.get((request.model, work.slot)):
                raise error
        return self._models[request.model]._forward(request.works, request.top_k, request.logits)


def serve(connection: Connection) -> None:
    logger = logging.getLogger("flexspec")
    logger.addHandler(_Notices(connection))
    logger.propagate = False
    itt.provide()  # unpickling a quantisation config imports torch
    server = _Server()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            answer = server.answer(connection.recv_bytes())
            connection.send_bytes(pickle.dumps(answer, pickle.HIGHEST_PROTOCOL))

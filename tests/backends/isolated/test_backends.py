"""The real backends behind the proxy."""

import os
import signal

import psutil
import pytest

from flexspec import BackendError, ModelError
from tests.backends import test_contract as contract
from tests.support.models import edited_copy
from tests.test_llm import PROMPT, assert_speculates

from .stand_in import children


class OneChild:
    """Stands in for the `backend` fixture, so that a single load serves several tests."""

    def __init__(self, backend, folder):
        [self.model] = backend.models(folder, slots=3, isolate=True)

    def models(self, *_, **__):
        for slot in range(3):
            self.model.release(slot)
        return [self.model]


def test_the_contract_holds_through_the_proxy(backend, tiny):
    isolated = OneChild(backend, tiny())
    contract.test_rows_top_k_and_logprobs(isolated, tiny)
    contract.test_a_tree_grown_level_by_level(isolated, tiny)
    contract.test_keeping_a_side_branch_from_several_passes(isolated, tiny)
    contract.test_a_rewind_keeps_what_a_text_shares_with_the_cache(isolated, tiny)
    contract.test_random_trees_in_several_slots(isolated, tiny)


def test_speculation_then_a_killed_engine(engine, tiny, tmp_path):
    with pytest.raises(ModelError, match=r"tensor lm_head\.weight is missing"):
        engine.llm(
            edited_copy(tiny(), tmp_path / "cut", lambda weights: weights.pop("lm_head.weight")),
            isolate=True,
        )
    target, draft = tiny(), tiny(noise=0.08)
    llm = engine.llm(target, draft=draft, isolate=True)
    result = assert_speculates(llm, target, draft, PROMPT, 32, dict(tree=[3, 2, 1]), (3, 2, 1))
    assert (result.backend, result.stats.side_branches > 0) == ("flexflow", True)
    [child] = children(psutil.Process(engine.process.call(os.getpid)))
    child.send_signal(signal.SIGABRT)
    with pytest.raises(BackendError, match=r"killed by SIGABRT. Its last lines:\n  Loading .*100%"):
        llm.generate(PROMPT)
    assert not child.is_running()
    # The parent has not opened the driver, so it holds nothing on the card.
    maps = psutil.Process(engine.process.call(os.getpid)).memory_maps()
    assert not [each.path for each in maps if "libcuda" in each.path]

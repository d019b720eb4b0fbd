"""Where a job goes when the engine of this process cannot serve it."""

import json
import re
import sys

import pytest

from tests.support import reference
from tests.support.process import CHECKOUT, succeed

pytestmark = pytest.mark.engine

PROMPT, COUNT = reference.random_tokens(9), 6
START = f"""
import json, sys, flexspec
def run(**options):
    try:
        result = flexspec.generate(
            {PROMPT}, model=sys.argv[1], dtype="float32", max_new_tokens={COUNT}, **options
        )
    except flexspec.BackendError as error:
        return print(json.dumps(type(error).__name__))
    print(json.dumps([result.backend, result.token_ids]))
"""


@pytest.fixture
def outcomes(engine_environment):
    def outcomes(script, model):
        command = sys.executable, "-c", START + script, model
        done = succeed(*command, cwd=CHECKOUT, env=engine_environment)
        return [json.loads(line) for line in done.stdout.splitlines()], done.stderr

    return outcomes


def test_a_long_context_that_the_cache_cannot_reach_still_runs_short_texts(outcomes, tiny):
    model = tiny(max_position_embeddings=500_000)
    found, log = outcomes("run(max_length=500_000, max_gpu_memory=100)", model)
    assert found == [["flexflow", reference.greedy(model, PROMPT, COUNT)]]
    assert re.search(r"max_length is 500000, but the KV cache has room for 5\d{4} tokens", log)


def test_after_a_cuda_error_the_next_load_runs_in_a_child(outcomes, tiny):
    script = """
from flexspec.system.loader import load_engine
run()
def fail(*_):
    raise RuntimeError("an illegal memory access was encountered")
load_engine().Model.forward = fail
run()
run()
"""
    found, _ = outcomes(script, tiny())
    exact = ["flexflow", reference.greedy(tiny(), PROMPT, COUNT)]
    assert found == [exact, "BackendError", exact]

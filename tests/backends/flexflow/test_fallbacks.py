"""Where a job goes when the engine of this process cannot serve it."""

import json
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


def test_a_long_context_that_the_engine_cannot_reserve_runs_on_torch(outcomes, tiny):
    script = """
long = dict(max_length=500_000, max_gpu_memory=400)
run(**long, backend="flexflow")
run(max_length=10240, max_gpu_memory=1)
run(**long, isolate=True)
run(**long)
"""
    model = tiny(max_position_embeddings=500_000)
    found, log = outcomes(script, model)
    on_torch = ["torch", reference.greedy(model, PROMPT, COUNT)]
    assert found == ["OutOfMemoryError", "OutOfMemoryError", on_torch, on_torch]
    assert "the engine has no room for 500000 tokens" in log


def test_after_a_cuda_error_the_next_load_runs_in_a_child(outcomes, tiny):
    script = """
from flexspec.backends.flexflow import engine
run()
def fail(*_):
    raise RuntimeError("an illegal memory access was encountered")
engine._engine.path.native.forward = fail
run()
run()
"""
    found, _ = outcomes(script, tiny())
    exact = ["flexflow", reference.greedy(tiny(), PROMPT, COUNT)]
    assert found == [exact, "BackendError", exact]

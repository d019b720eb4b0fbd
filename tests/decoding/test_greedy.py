"""Whatever drafts, and whatever shares the batch, the output is transformers' own."""

import functools
import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from flexspec.options import MODES
from tests.support import reference
from tests.support.models import byte_tokenizer
from tests.support.reference import random_tokens

# The second repeats itself, so that n-gram lookup has something to propose.
PROMPTS = [random_tokens(7), random_tokens(5, seed=1) * 4, [9], random_tokens(40, seed=2)]
LONGEST = 128


@pytest.fixture(scope="module")
def plain(tiny):
    return functools.cache(lambda index: reference.greedy(tiny(), PROMPTS[index], LONGEST))


@pytest.fixture
def llms(backend, tiny):
    perfect, partly_wrong, useless = tiny(), tiny(noise=0.08), tiny(seed=1)
    drafters = {
        # First, so that the engine holds every model.
        "all": [useless, partly_wrong, perfect, "ngram"],
        "perfect": perfect,
        "partly wrong": partly_wrong,
        "useless": useless,
        "ngram": "ngram",
        "mixed": [partly_wrong, useless, "ngram"],
    }
    return {name: backend.llm(tiny(), draft=each, max_batch=3) for name, each in drafters.items()}


@pytest.mark.tokens
def test_every_drafter_in_every_mode_alone_and_in_a_batch(llms, plain):
    taus = {}
    for name, llm in llms.items():
        length = LONGEST if name in ("perfect", "useless") else 46
        for mode in MODES:
            alone = llm.generate(PROMPTS[0], mode=mode, max_new_tokens=length)
            batch = llm.generate(PROMPTS, mode=mode, max_new_tokens=12)
            assert alone.token_ids == plain(0)[:length]
            assert [each.token_ids for each in batch] == [plain(i)[:12] for i in range(4)]
            if mode != "auto":
                steps = batch[0].stats.tokens_per_step[:-1]
                assert steps == alone.stats.tokens_per_step[: len(steps)]
            taus[name, mode] = alone.stats.tau
    for mode, most in [("sequence", 5), ("tree", 9)]:
        assert taus["all", mode] == most
        assert taus["perfect", mode] == 127 / math.ceil(127 / most)
        assert 1.5 < taus["partly wrong", mode] <= taus["mixed", mode] < most
        assert taus["useless", mode] < 1.1


def test_random_trees_lengths_and_stops(llms, plain):
    def decode(ids):
        return byte_tokenizer().decode([token for token in ids if token < 256])

    speculation = st.one_of(
        st.fixed_dictionaries(dict(tree=st.lists(st.integers(1, 3), min_size=1, max_size=4))),
        st.fixed_dictionaries(dict(gamma=st.integers(1, 12))),
        st.fixed_dictionaries(dict(mode=st.sampled_from(MODES))),
    )
    batches = st.lists(st.integers(0, len(PROMPTS) - 1), min_size=1, max_size=5)

    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from(sorted(llms)), speculation, batches, st.integers(0, 30), st.data())
    def check(drafter, options, batch, length, data):
        output = plain(batch[0])[:30]
        text = decode(output)
        spans = st.tuples(st.integers(0, len(text) - 1), st.integers(1, 4))
        stops = dict(
            stop=[text[at : at + size] for at, size in data.draw(st.lists(spans, max_size=2))],
            stop_token_ids=data.draw(st.lists(st.sampled_from(output), max_size=1)),
        )
        prompts = [[*PROMPTS[index]] for index in batch]
        results = llms[drafter].generate(prompts, max_new_tokens=length, **options, **stops)
        for index, result in zip(batch, results, strict=True):
            before = decode(PROMPTS[index])

            def new_text(ids, index=index, before=before):
                after = decode(PROMPTS[index] + ids)
                return after.removeprefix(before) if after.startswith(before) else decode(ids)

            expected = reference.stopped(plain(index)[:length], new_text, **stops)
            assert (result.token_ids, result.text, result.finish_reason) == expected
            assert sum(result.stats.tokens_per_step) == len(result.token_ids[1:])

    check()

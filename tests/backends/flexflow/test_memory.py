"""The planned pool must hold the model: Legion aborts when it does not."""

import re
from dataclasses import replace

import pytest

from flexspec import OutOfMemoryError, errors
from flexspec.backends import Job
from flexspec.backends.flexflow.families import shape_of
from flexspec.backends.flexflow.memory import plan
from flexspec.backends.flexflow.tuned_layout import TunedLayout
from flexspec.backends.flexflow.upstream_layout import UpstreamLayout
from flexspec.backends.seam import Extension
from flexspec.system import memory
from flexspec.system.memory import MIB, OUTSIDE_MIB
from tests.device.install import Card, environment
from tests.support import child
from tests.support.models import FAMILY_SETTINGS, TINY, save_zeros
from tests.support.shapes import LARGE_CARD, LLAMA_7B, LLAMA_68M, OPT_13B, OPT_125M, SMALL_CARD

LLAMAS, OPTS = [LLAMA_7B, LLAMA_68M], [OPT_13B, OPT_125M]
OPT_13B_LAYER_MIB = 600


@pytest.fixture(autouse=True)
def _host_with_64_gib(monkeypatch):
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 64 * 2**30)


def planned(configs, free_mib, max_length=2048, dtype="float16", kind=TunedLayout, **options):
    least = kind(tuple(map(shape_of, configs)), dtype, max_length)
    return plan(least, Job([], **options), free_mib * MIB)


@pytest.mark.parametrize(
    ("config", "parameters"),
    # As published. The engine holds OPT's tied head a second time.
    [(LLAMA_7B, 6_738_415_616), (OPT_13B, 12_853_473_280 + 50272 * 5120)],
)
@pytest.mark.parametrize("card", [SMALL_CARD, LARGE_CARD])
@pytest.mark.parametrize("kind", [TunedLayout, UpstreamLayout])
def test_a_pool_is_little_more_than_its_weights_and_cache(config, parameters, card, kind):
    layout = planned([config], card, kind=kind, offload=True)
    needed = 2 * (parameters + 2560 * config["num_hidden_layers"] * 2 * config["hidden_size"])
    assert needed < layout.pool_mib * MIB < 1.03 * needed
    assert layout.offloaded_bytes == layout.staging_mib == 0


@pytest.mark.parametrize(("free_gib", "slots"), [(20, 1), (32, 2), (80, 8)])
def test_slots_that_nobody_asked_for_leave_room_on_the_card(free_gib, slots):
    # 2.25 GiB a slot, beside 12.6 of weights
    assert planned([LLAMA_7B], free_gib * 1024, 4096, slots=None).slots == slots


@pytest.mark.parametrize(("kind", "slots"), [(TunedLayout, [64, 64]), (UpstreamLayout, [64, 48])])
def test_slots_stop_at_what_the_kernels_can_index(kind, slots):
    layouts = [planned([LLAMA_7B], 2**20, length, kind=kind, slots=99) for length in (512, 10240)]
    assert [layout.slots for layout in layouts] == slots


@pytest.mark.parametrize(("kind", "mib_a_slot"), [(TunedLayout, 320), (UpstreamLayout, 1280)])
def test_only_upstreams_cache_repeats_grouped_heads(kind, mib_a_slot):
    grouped = [LLAMA_7B | dict(num_key_value_heads=8)]
    one, two = (planned(grouped, LARGE_CARD, kind=kind, slots=slots) for slots in (1, 2))
    assert two.pool_mib - one.pool_mib == mib_a_slot


def test_passes_shrink_before_a_load_is_refused_or_offloaded():
    roomy = planned(LLAMAS, SMALL_CARD)
    least_mib = replace(roomy, rows=128).pool_mib
    tight = planned(LLAMAS, SMALL_CARD, max_gpu_memory=least_mib, offload=True)
    assert (roomy.rows, tight.rows, tight.offloaded_layers) == (1024, 128, 0)


@pytest.mark.parametrize(
    ("card", "ceiling", "budget", "offloaded"),
    [(SMALL_CARD, 21000, 21000, 9), (LARGE_CARD, 21000, 21000, 9), (16000, None, 14000, 21)],
)
@pytest.mark.parametrize("kind", [TunedLayout, UpstreamLayout])
def test_offload_keeps_as_many_layers_as_fit(card, ceiling, budget, offloaded, kind):
    offloaded += kind is UpstreamLayout  # its scratch grows with the layers
    layout = planned(OPTS, card, 128, kind=kind, offload=True, max_gpu_memory=ceiling)
    assert budget - OPT_13B_LAYER_MIB < layout.pool_mib <= budget
    assert layout.offloaded_bytes == offloaded * OPT_13B_LAYER_MIB * MIB
    assert layout.staging_mib == 200


def test_a_ceiling_above_the_card_gets_a_size_that_fits(caplog):
    errors.warn_once.cache_clear()
    assert planned(LLAMAS, SMALL_CARD, max_gpu_memory=70000) == planned(LLAMAS, SMALL_CARD)
    assert "is 70000 MiB, but the card has 32760 MiB free; 28000 fits" in caplog.text
    caplog.clear()
    planned(LLAMAS, LARGE_CARD, max_gpu_memory=70000)
    assert not caplog.text


@pytest.mark.parametrize(
    ("configs", "free", "options", "remedies"),
    [
        (LLAMAS, SMALL_CARD, dict(slots=16), {"max_batch", "max_length", "offload"}),
        (LLAMAS, 20000, dict(dtype="float32"), {"float16", "offload"}),
        ([LLAMA_7B, LLAMA_7B], 20000, {}, {"drafters", "offload"}),
        (OPTS, SMALL_CARD, dict(max_gpu_memory=21000), {"ceiling", "offload"}),
        (OPTS, 3500, dict(offload=True), {"max_length"}),
        (OPTS, 1000, {}, set()),
    ],
)
def test_what_cannot_fit_names_the_bytes_and_remedies_that_work(configs, free, options, remedies):
    with pytest.raises(OutOfMemoryError) as raised:
        planned(configs, free, **options)
    message = str(raised.value)
    needed, available = (int(n.replace(",", "")) for n in re.findall(r"\d+(?:,\d{3})+", message))
    assert needed > available == options.get("max_gpu_memory", free) * MIB

    def number_after(words):
        return int(re.search(rf"{words}(?: \(now \d+\))? to (\d+)", message)[1])

    advice = message.partition("You can")[2]
    changes = {
        "max_batch": lambda: dict(slots=number_after("max_batch")),
        "max_length": lambda: dict(max_length=number_after("max_length")),
        "ceiling": lambda: dict(max_gpu_memory=number_after("ceiling")),
        "float16": lambda: dict(dtype="float16"),
        "drafters": lambda: dict(configs=configs[:1]),
        "offload": lambda: dict(offload=True),
    }
    assert {name for name in changes if name in advice} == remedies
    for name in remedies:
        layout = planned(**dict(configs=configs, free_mib=free, **options) | changes[name]())
        assert layout.pool_mib + OUTSIDE_MIB <= free
        if name == "max_batch":
            assert replace(layout, slots=layout.slots + 1).pool_mib + OUTSIDE_MIB > free


def test_offloaded_weights_must_fit_on_the_host(monkeypatch):
    options = dict(max_length=128, offload=True, max_gpu_memory=21000)
    with pytest.raises(OutOfMemoryError, match=r"need 5400 MiB.*-ll:zsize\) is 5399 MiB"):
        planned(OPTS, SMALL_CARD, max_host_memory=5399, **options)
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 4000 * MIB)
    with pytest.raises(OutOfMemoryError, match=r"need 5400 MiB.*4000 MiB .* are free"):
        planned(OPTS, SMALL_CARD, max_host_memory=40000, **options)


def run_a_full_pass(process, tmp_path, configs, **options):
    folders = [save_zeros(tmp_path / str(i), **config) for i, config in enumerate(configs)]
    process.call(child.skip_reading_weights)
    for model in process.make(child.open_models, "flexflow", *folders, **options):
        assert model.extend([Extension(0, [0] * 128)])[0].ids.shape == (128, 1)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("configs", "card", "options", "on_device", "pinned"),
    [
        (LLAMAS, SMALL_CARD, dict(slots=None), range(18000, 20000), 0),
        (OPTS, LARGE_CARD, dict(slots=None), range(40000, 43000), 0),
        (
            OPTS,
            SMALL_CARD,
            dict(max_length=128, offload=True, max_gpu_memory=21000),
            range(21000 - OPT_13B_LAYER_MIB, 21001),
            9 * OPT_13B_LAYER_MIB,
        ),
    ],
    ids=["llama-7b", "opt-13b", "opt-13b-offloaded"],
)
def test_whole_models_load_and_pin_only_what_is_offloaded(
    engine_arch, start_process, kernels, tmp_path, configs, card, options, on_device, pinned
):
    process = start_process(environment(Card(engine_arch, memory=card, compute=False)) | kernels)
    process.call(child.pretend_host_has_gib, 64)
    run_a_full_pass(process, tmp_path, configs, dtype="float16", **options)
    assert process.call(child.emulated_mib, "OnDevice") in on_device
    if pinned and kernels["FLEXSPEC_KERNELS"] == "upstream":
        pinned += OPT_13B_LAYER_MIB
    assert pinned <= process.call(child.emulated_mib, "Pinned") < pinned + 200


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        (LLAMA_7B | dict(num_hidden_layers=2, vocab_size=128256, head_dim=64), "float32"),
        (TINY | dict(model_type="llama", num_hidden_layers=100), "float16"),
        (TINY | FAMILY_SETTINGS["opt"] | dict(model_type="opt", num_hidden_layers=100), "float32"),
    ],
    ids=["large-vocabulary", "100-layers", "100-opt-layers"],
)
def test_the_plan_is_enough(engine_arch, start_process, kernels, tmp_path, config, dtype):
    process = start_process(environment(Card(engine_arch, memory=80_000, compute=False)) | kernels)
    run_a_full_pass(process, tmp_path, [config], dtype=dtype, slots=3)
    kind = TunedLayout if kernels["FLEXSPEC_KERNELS"] == "tuned" else UpstreamLayout
    length = config["max_position_embeddings"]
    layout = planned([config], 80_000, length, dtype, kind, slots=3)
    assert 0 <= layout.pool_mib - process.call(child.emulated_mib, "OnDevice") <= 3

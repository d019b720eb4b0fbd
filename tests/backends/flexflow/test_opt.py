import pytest

from flexspec.backends.flexflow.support import unsupported
from tests.backends.test_contract import assert_close, logits_of
from tests.support import reference
from tests.support.models import edited_copy
from tests.support.reference import random_tokens
from tests.support.shapes import OPT_13B, OPT_125M
from tests.test_llm import PROMPT, SPECULATION, assert_speculates


def test_variants_up_to_their_last_position(either_engine, tiny, tmp_path):
    def as_opt_13b_names_them(weights):
        for name in list(weights):
            weights[name.removeprefix("model.")] = weights.pop(name)

    short = dict(max_position_embeddings=40)
    folders = [
        tiny("opt", **short),
        tiny("opt", **short, num_attention_heads=1, tie_word_embeddings=False),
        tiny("opt", **short, hidden_size=1152, word_embed_proj_dim=1152, num_attention_heads=9),
        tiny("opt", **short, num_hidden_layers=1, vocab_size=333, ffn_dim=128),
    ]
    renamed = edited_copy(folders[0], tmp_path / "renamed", tensors=as_opt_13b_names_them)
    tokens = random_tokens(40)
    for model, folder in zip(
        either_engine.models(*folders, renamed), [*folders, folders[0]], strict=True
    ):
        assert_close(logits_of(model, tokens), reference.logits(folder, tokens))


def test_as_target_and_as_drafter(either_engine, tiny):
    # With a tied head, a random model repeats its last token.
    target, draft = (tiny("opt", tie_word_embeddings=False, noise=noise) for noise in (0, 0.08))
    llm = either_engine.llm(target, draft=draft)
    for options, widths in SPECULATION:
        stats = assert_speculates(llm, target, draft, PROMPT, 48, options, widths).stats
        assert 1.5 < stats.tau < len(widths) + 1


@pytest.mark.parametrize("order", [1, -1], ids=["llama-first", "opt-first"])
def test_beside_a_llama(either_engine, tiny, order):
    """On upstream's kernels, the two share their input buffers and activations."""
    folders, tokens = [tiny(), tiny("opt")][::order], random_tokens(12)
    models = either_engine.models(*folders)
    for start in (0, 6):
        for model, folder in zip(models, folders, strict=True):
            expected = reference.logits(folder, tokens)[start : start + 6]
            assert_close(logits_of(model, tokens[start : start + 6]), expected)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (dict(do_layer_norm_before=False), "norms after attention"),
        (dict(word_embed_proj_dim=512), "projected embeddings"),
        (dict(hidden_size=2560, num_attention_heads=32), "head size 80, not 64 or 128"),
        (dict(hidden_size=800, num_attention_heads=12), "hidden size 800 over 12 heads"),
        (dict(activation_function="gelu"), "activation 'gelu'"),
        (dict(enable_bias=False), "no biases"),
        (dict(layer_norm_elementwise_affine=False), "norms without weights"),
        (dict(_remove_final_layer_norm=True), "no final norm"),
        (dict(ffn_dim=None), "ffn_dim is None in config.json"),
    ],
)
def test_other_layouts_are_named(change, reason):
    assert unsupported(OPT_125M) == unsupported(OPT_13B) == []
    assert reason in unsupported(OPT_125M | change)

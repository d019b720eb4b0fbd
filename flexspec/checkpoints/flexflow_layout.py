"""The tensors that a config implies, and the files that FlexFlow's converters give them.

The files have no header, so the config is the only source of their shapes.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

Config = Mapping[str, Any]
Shape = tuple[int, ...]

_MOST_LAYERS = 10_000


@dataclass(frozen=True)
class Slot:
    name: str
    """Hugging Face's."""
    shape: Shape
    old_file: str
    new_file: str
    is_copy: bool = False
    """A tied head, which is stored but need not be read."""
    is_optional: bool = False


def slots(config: Config) -> list[Slot]:
    """For a model type in FAMILIES. Raises ValueError if the config lacks a size."""
    return list(FAMILIES[config["model_type"]](config))


def _llama(config: Config) -> Iterator[Slot]:
    def module(name: str, old: str, *shape: int, bias: object = False) -> Iterator[Slot]:
        return _module(f"model.{name}", old, name, shape, bias)

    vocab, hidden = _size(config, "vocab_size"), _size(config, "hidden_size")
    inner, heads = _size(config, "intermediate_size"), _size(config, "num_attention_heads")
    head_size = _size(config, "head_dim", hidden // heads)
    width, kv_width = heads * head_size, _size(config, "num_key_value_heads", heads) * head_size
    attention_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    layer = [
        ("input_layernorm", "attention_norm", (hidden,), False),
        ("self_attn.q_proj", "attention_wq", (width, hidden), attention_bias),
        ("self_attn.k_proj", "attention_wk", (kv_width, hidden), attention_bias),
        ("self_attn.v_proj", "attention_wv", (kv_width, hidden), attention_bias),
        ("self_attn.o_proj", "attention_wo", (hidden, width), attention_bias),
        ("post_attention_layernorm", "ffn_norm", (hidden,), False),
        ("mlp.gate_proj", "feed_forward_w1", (inner, hidden), mlp_bias),
        ("mlp.down_proj", "feed_forward_w2", (hidden, inner), mlp_bias),
        ("mlp.up_proj", "feed_forward_w3", (inner, hidden), mlp_bias),
    ]
    yield from module("embed_tokens", "tok_embeddings", vocab, hidden)
    for i in _layers(config):
        for name, old, shape, bias in layer:
            yield from module(f"layers.{i}.{name}", f"layers_{i}_{old}", *shape, bias=bias)
    yield from module("norm", "norm", hidden)
    # Not every release of the converter wrote a tied head.
    tied = bool(config.get("tie_word_embeddings"))
    yield Slot("lm_head.weight", (vocab, hidden), "output_weight", "lm_head.weight", tied, tied)


def _opt(config: Config) -> Iterator[Slot]:
    def module(name: str, *shape: int, new: str = "", bias: object = False) -> Iterator[Slot]:
        old = (new or name).replace("self_attn", "attention").replace(".", "_")
        for letter in "qkvo":
            old = old.replace(f"_{letter}_proj", f"_w{letter}")
        return _module(f"model.decoder.{name}", old, new or name, shape, bias)

    def norm(name: str, new: str = "") -> Iterator[Slot]:
        if config.get("layer_norm_elementwise_affine", True):
            yield from module(name, hidden, new=new, bias=True)

    vocab, hidden = _size(config, "vocab_size"), _size(config, "hidden_size")
    inner, embedded = _size(config, "ffn_dim"), _size(config, "word_embed_proj_dim", hidden)
    bias = config.get("enable_bias", True)
    yield from module("embed_tokens", vocab, embedded)
    # OPT's positions start at 2.
    yield from module("embed_positions", _size(config, "max_position_embeddings", 2048) + 2, hidden)
    if embedded != hidden:
        yield from module("project_in", hidden, embedded)
        yield from module("project_out", embedded, hidden)
    for i in _layers(config):
        attention, fused = f"layers.{i}.self_attn", f"layers.{i}.add_bias_residual_layer_norm"
        yield from norm(f"{attention}_layer_norm")
        for letter in "qkv":
            yield from module(f"{attention}.{letter}_proj", hidden, hidden, bias=bias)
        yield from module(f"{attention}.out_proj", hidden, hidden, new=f"{attention}.o_proj")
        if bias:
            file = f"{fused}.attn_bias"
            name = f"model.decoder.{attention}.out_proj.bias"
            yield Slot(name, (hidden,), file.replace(".", "_"), file)
        yield from norm(f"layers.{i}.final_layer_norm", fused)
        yield from module(f"layers.{i}.fc1", inner, hidden, bias=bias)
        yield from module(f"layers.{i}.fc2", hidden, inner, bias=bias)
    if config.get("do_layer_norm_before", True) and not config.get("_remove_final_layer_norm"):
        yield from norm("final_layer_norm")
    tied = bool(config.get("tie_word_embeddings", True))
    old_head = "embed_tokens_weight_lm_head"
    yield Slot("lm_head.weight", (vocab, embedded), old_head, "lm_head.weight", tied)


FAMILIES = {"llama": _llama, "opt": _opt}


def _module(name: str, old: str, new: str, shape: Shape, bias: object) -> Iterator[Slot]:
    yield Slot(f"{name}.weight", shape, f"{old}_weight", f"{new}.weight")
    if bias:
        yield Slot(f"{name}.bias", shape[:1], f"{old}_bias", f"{new}.bias")


def _layers(config: Config) -> range:
    return range(_size(config, "num_hidden_layers", limit=_MOST_LAYERS))


def _size(config: Config, key: str, default: int | None = None, limit: int = 2**31) -> int:
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or not 0 < value < limit:
        raise ValueError(f"{key} is {value!r}")
    return value

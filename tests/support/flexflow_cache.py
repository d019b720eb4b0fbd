"""FlexFlow caches as upstream's converters leave them. Nothing here uses flexspec.

    source = save_cacheable(tmp_path / "source", "opt", num_hidden_layers=12)
    add_to_cache(tmp_path / "cache", "facebook/opt-125m", source, names="old")

`source` stays a folder that transformers loads, tokenizer included, for the reference.
"""

import functools
import io
import json
import re
import shutil

import sentencepiece
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from .models import VOCAB, save_model

# Hugging Face's name: (old name, new name). N is a layer's number.
LLAMA_NAMES = {
    "model.embed_tokens.weight": ("tok_embeddings_weight", "embed_tokens.weight"),
    "model.layers.N.input_layernorm.weight": (
        "layers_N_attention_norm_weight",
        "layers.N.input_layernorm.weight",
    ),
    "model.layers.N.self_attn.q_proj.weight": (
        "layers_N_attention_wq_weight",
        "layers.N.self_attn.q_proj.weight",
    ),
    "model.layers.N.self_attn.k_proj.weight": (
        "layers_N_attention_wk_weight",
        "layers.N.self_attn.k_proj.weight",
    ),
    "model.layers.N.self_attn.v_proj.weight": (
        "layers_N_attention_wv_weight",
        "layers.N.self_attn.v_proj.weight",
    ),
    "model.layers.N.self_attn.o_proj.weight": (
        "layers_N_attention_wo_weight",
        "layers.N.self_attn.o_proj.weight",
    ),
    "model.layers.N.post_attention_layernorm.weight": (
        "layers_N_ffn_norm_weight",
        "layers.N.post_attention_layernorm.weight",
    ),
    "model.layers.N.mlp.gate_proj.weight": (
        "layers_N_feed_forward_w1_weight",
        "layers.N.mlp.gate_proj.weight",
    ),
    "model.layers.N.mlp.down_proj.weight": (
        "layers_N_feed_forward_w2_weight",
        "layers.N.mlp.down_proj.weight",
    ),
    "model.layers.N.mlp.up_proj.weight": (
        "layers_N_feed_forward_w3_weight",
        "layers.N.mlp.up_proj.weight",
    ),
    "model.norm.weight": ("norm_weight", "norm.weight"),
    "lm_head.weight": ("output_weight", "lm_head.weight"),
}
# The same, after "model.decoder.". A * is "weight" or "bias".
OPT_NAMES = {
    "embed_tokens.weight": ("embed_tokens_weight", "embed_tokens.weight"),
    "embed_positions.weight": ("embed_positions_weight", "embed_positions.weight"),
    "project_in.weight": ("project_in_weight", "project_in.weight"),
    "project_out.weight": ("project_out_weight", "project_out.weight"),
    "layers.N.self_attn_layer_norm.*": (
        "layers_N_attention_layer_norm_*",
        "layers.N.self_attn_layer_norm.*",
    ),
    "layers.N.self_attn.q_proj.*": ("layers_N_attention_wq_*", "layers.N.self_attn.q_proj.*"),
    "layers.N.self_attn.k_proj.*": ("layers_N_attention_wk_*", "layers.N.self_attn.k_proj.*"),
    "layers.N.self_attn.v_proj.*": ("layers_N_attention_wv_*", "layers.N.self_attn.v_proj.*"),
    "layers.N.self_attn.out_proj.weight": (
        "layers_N_attention_wo_weight",
        "layers.N.self_attn.o_proj.weight",
    ),
    "layers.N.self_attn.out_proj.bias": (
        "layers_N_add_bias_residual_layer_norm_attn_bias",
        "layers.N.add_bias_residual_layer_norm.attn_bias",
    ),
    "layers.N.final_layer_norm.*": (
        "layers_N_add_bias_residual_layer_norm_*",
        "layers.N.add_bias_residual_layer_norm.*",
    ),
    "layers.N.fc1.*": ("layers_N_fc1_*", "layers.N.fc1.*"),
    "layers.N.fc2.*": ("layers_N_fc2_*", "layers.N.fc2.*"),
    "final_layer_norm.*": ("final_layer_norm_*", "final_layer_norm.*"),
    "lm_head.weight": ("embed_tokens_weight_lm_head", "lm_head.weight"),
}
TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
]
CORPUS = [
    "Three tips for staying healthy are: eat well, sleep well, and move every day.",
    "The quick brown fox jumps over the lazy dog, and then the other one does too.",
    "There are three things that they say are healthy for the heart and the head.",
    "    indented = [1, 22, 333]  # Grüße, naïve café",
] * 4


def save_cacheable(folder, family="llama", **options):
    """`save_model` in float16, with the special ids and the old tokenizer files of its family."""
    if family == "llama":
        defaults = dict(bos_token_id=1, eos_token_id=2, num_key_value_heads=None)
    else:
        defaults = dict(bos_token_id=2, eos_token_id=2, pad_token_id=1)
    save_model(folder, family, **{"saved_as": "float16", **defaults, **options})
    (folder / "tokenizer.json").unlink()
    (save_llama_tokenizer if family == "llama" else save_opt_tokenizer)(folder)
    return folder


def add_to_cache(cache, model_id, source, names="old", precision="half", tokenizer=True):
    """Returns the folder of the weights."""
    configs, tokenizers, weights = (
        cache / part / model_id.lower() for part in ("configs", "tokenizers", "weights")
    )
    weights /= f"{precision}-precision"
    for folder in (configs, weights, *([tokenizers] if tokenizer else [])):
        folder.mkdir(parents=True, exist_ok=True)
        if folder != configs:
            (folder / "rev_sha.txt").write_text("0123456789abcdef" * 2 + "01234567")
    shutil.copy(source / "config.json", configs)
    for name in TOKENIZER_FILES:
        if tokenizer and (source / name).exists():
            shutil.copy(source / name, tokenizers)

    family = json.loads((source / "config.json").read_text())["model_type"]
    tensors = load_file(source / "model.safetensors")
    embedding = next(values for name, values in tensors.items() if "embed_tokens" in name)
    for name, values in {"lm_head.weight": embedding, **tensors}.items():
        values = values.to({"half": torch.float16, "full": torch.float32}[precision])
        values.numpy().tofile(weights / _file_name(family, name, names))
    return weights


def _file_name(family, name, names):
    table = {"llama": LLAMA_NAMES, "opt": OPT_NAMES}[family]
    layer = "".join(re.findall(r"layers\.(\d+)", name))
    key = name.removeprefix("model.decoder.").replace(f"layers.{layer}", "layers.N")
    stem, _, kind = key.rpartition(".")
    old, new = table.get(key) or table[f"{stem}.*"]
    return {"old": old, "new": new}[names].replace("N", layer).replace("*", kind)


def save_llama_tokenizer(folder, **settings):
    """A tokenizer.model, with the files that transformers 4 saved beside it."""
    (folder / "tokenizer.model").write_bytes(train_sentencepiece())
    tokens = dict(bos_token="<s>", eos_token="</s>", unk_token="<unk>")
    defaults = dict(tokenizer_class="LlamaTokenizer", add_eos_token=False, pad_token=None)
    _save_settings(folder, tokens, defaults | settings)


def save_opt_tokenizer(folder, **settings):
    """vocab.json and merges.txt, with files like those of facebook/opt-125m."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<s>", "<pad>", "</s>", "<unk>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    trained.train_from_iterator(CORPUS, trainer)
    trained.model.save(str(folder))
    tokens = dict(bos_token="</s>", eos_token="</s>", unk_token="</s>", pad_token="<pad>")
    _save_settings(folder, tokens, dict(errors="replace", add_prefix_space=False) | settings)


@functools.cache
def train_sentencepiece(**options):
    """LLaMA's settings, unless `options` differ."""
    model = io.BytesIO()
    llama = dict(
        model_type="bpe",
        vocab_size=VOCAB,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
    )
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        minloglevel=2,
        num_threads=1,
        hard_vocab_limit=False,
        **llama | options,
    )
    return model.getvalue()


def _save_settings(folder, tokens, settings):
    flags = dict(lstrip=False, rstrip=False, single_word=False, normalized=True)
    plain = {name: dict(content=text, **flags) for name, text in tokens.items()}
    typed = {name: {"__type": "AddedToken", **token} for name, token in plain.items()}
    (folder / "special_tokens_map.json").write_text(json.dumps(plain))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"add_bos_token": True, **typed, **settings})
    )


def snapshot(folder):
    """Differs once anything under `folder` is written, added or removed."""
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in [folder, *folder.rglob("*")]
    }

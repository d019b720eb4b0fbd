import json
import shutil

import pytest
import sentencepiece
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from flexspec import ModelError
from flexspec.checkpoints import Checkpoint
from tests.support.flexflow_cache import (
    CORPUS,
    save_llama_tokenizer,
    save_opt_tokenizer,
    train_sentencepiece,
)

PROMPT = "Three tips for staying healthy are: "
FRAGMENTS = [
    *" ".join(CORPUS[:4]).split(),
    *[" ", " ", " ", "  ", "\n", "\t", "\r\n", "▁", "Ġ", "'s", "ﬁ", "健康", "🙂", "<0x41>"],
    *["<s>", "</s>", "<unk>", "<pad>", "<|endoftext|>", "<tool>", "<sep>", "[PAD]", "<extra>"],
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=12).map("".join)
NUMBERED = {
    "321": dict(content="<tool>", special=False, lstrip=True, normalized=True),
    "320": dict(content="[PAD]", special=True, rstrip=True, normalized=False),
}
ADDED = {"added_tokens.json": {"<tool>": 321, "[PAD]": 320}}


def save(folder, family, files=None, trained=None, **options):
    (folder / "config.json").write_text(json.dumps({"model_type": family}))
    (save_llama_tokenizer if family == "llama" else save_opt_tokenizer)(folder, **options)
    if trained:
        (folder / "tokenizer.model").write_bytes(train_sentencepiece(**trained))
    for name, content in (files or {}).items():
        (folder / name).unlink(missing_ok=True)
        if content is not None:
            (folder / name).write_text(json.dumps(content))
    return folder


@pytest.fixture
def converted(monkeypatch):
    """Our tokenizer for a folder, with no way to fall back on transformers."""
    monkeypatch.setattr("flexspec.checkpoints.tokenizer.find_spec", lambda name: None)
    return lambda folder: Checkpoint(str(folder)).tokenizer


def assert_alike(ours, folder, **overrides):
    theirs = transformers.AutoTokenizer.from_pretrained(folder, **overrides)

    @settings(max_examples=40)
    @given(TEXTS, st.lists(st.integers(0, len(theirs) - 1), max_size=8))
    @example(PROMPT, [])
    @example(" Three<s>tips </s> for  <tool> the [PAD] <sep>one<extra> <pad>  ", [])
    @example(" ".join(CORPUS[:4]), [])
    def check(text, others):
        ids = theirs.encode(text)
        assert ours.encode(text) == ids
        assert ours.encode(text, False) == theirs.encode(text, add_special_tokens=False)
        for each in (ids, others):
            assert ours.decode(each) == theirs.decode(each, skip_special_tokens=True)

    check()


SYMBOLS = dict(user_defined_symbols="<tool>", control_symbols="<sep>")
VARIANTS = {
    "llama": {},
    "llama, legacy": dict(legacy=True),
    "llama, no prefix space": dict(add_prefix_space=False, tokenizer_class="LlamaTokenizerFast"),
    "llama, EOS for BOS": dict(add_bos_token=False, add_eos_token=True),
    "llama, numbered tokens": dict(added_tokens_decoder=NUMBERED, legacy=False),
    "llama, added_tokens.json": dict(files=ADDED, pad_token="[PAD]"),
    "llama, new special tokens": dict(pad_token="[PAD]", additional_special_tokens=["<extra>"]),
    "llama, symbols": dict(trained=SYMBOLS),
    "llama, special tokens as text": dict(split_special_tokens=True),
    "llama, no class": dict(tokenizer_class=None),
    "llama, no class, not legacy": dict(tokenizer_class=None, legacy=False),
    "llama, no class, numbered": dict(tokenizer_class=None, added_tokens_decoder=NUMBERED),
    "llama, no class, symbols": dict(tokenizer_class=None, trained=SYMBOLS),
    "llama, no class, unigram": dict(
        tokenizer_class=None,
        trained=dict(
            model_type="unigram", normalization_rule_name="nmt_nfkc", remove_extra_whitespaces=True
        ),
    ),
    "llama, no class, no bytes or prefix": dict(
        tokenizer_class=None, trained=dict(byte_fallback=False, add_dummy_prefix=False)
    ),
    "opt": {},
    "opt, prefix space": dict(add_prefix_space=True, tokenizer_class="GPT2Tokenizer"),
    "opt, no BOS": dict(add_bos_token=False),
    "opt, numbered tokens": dict(added_tokens_decoder=NUMBERED),
    "opt, added_tokens.json": dict(files=ADDED, additional_special_tokens=["[PAD]"]),
    "gpt2, bare": dict(files={"tokenizer_config.json": None, "special_tokens_map.json": None}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_ids_and_text_are_those_of_transformers(tmp_path, converted, variant):
    folder = save(tmp_path, variant.split(",")[0], **VARIANTS[variant])
    assert_alike(converted(folder), folder)


@pytest.mark.parametrize("config", [None, {"model_max_length": 2048}])
def test_opt_starts_with_its_eos_even_if_no_file_says_so(tmp_path, converted, config):
    (full := tmp_path / "full").mkdir()
    files = {"tokenizer_config.json": config, "special_tokens_map.json": None}
    ours = converted(save(tmp_path, "opt", files))
    assert ours.piece(ours.encode(PROMPT)[0]) == "</s>"
    assert_alike(ours, save(full, "opt"))


def test_a_lone_tokenizer_model_encodes_as_sentencepiece_does(tmp_path, converted):
    save(tmp_path, "llama", {"tokenizer_config.json": None, "special_tokens_map.json": None})
    theirs = sentencepiece.SentencePieceProcessor(model_proto=train_sentencepiece())
    for text in (PROMPT, "  the  🙂\n", *CORPUS[:4]):
        assert converted(tmp_path).encode(text) == theirs.encode(text, add_bos=True)
    assert_alike(converted(tmp_path), tmp_path, add_bos_token=True)


def test_pieces_merge_by_score_as_llamas_runs_of_spaces_need(tmp_path, converted):
    model = ModelProto.FromString(train_sentencepiece())
    first = next(entry for entry in model.pieces if entry.type == entry.NORMAL)
    spaces = next(entry for entry in model.pieces if entry.piece == "▁▁")
    spaces.piece, first.piece, first.score = first.piece, spaces.piece, -1e9
    (save(tmp_path, "llama") / "tokenizer.model").write_bytes(model.SerializeToString())
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
    assert theirs.encode("the  the", out_type=str) == ["▁the", "▁", "▁the"]
    for text in ("the  the", "the\n    the"):
        assert converted(tmp_path).encode(text) == theirs.encode(text, add_bos=True)


def test_the_first_llama_conversions_had_empty_special_tokens(tmp_path, converted):
    (full := tmp_path / "full").mkdir()
    config = dict(bos_token="", eos_token="", unk_token="", tokenizer_class="LLaMATokenizer")
    save(tmp_path, "llama", {"tokenizer_config.json": config, "special_tokens_map.json": {}})
    assert_alike(converted(tmp_path), save(full, "llama"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tmp_path, converted, encoding):
    clean = converted(save(tmp_path, "opt")).encode(CORPUS[3])
    for file in tmp_path.iterdir():
        file.write_text(file.read_text("utf-8"), encoding, newline="\r\n")
    assert converted(tmp_path).encode(CORPUS[3]) == clean


def test_a_model_cut_anywhere_is_named(tmp_path, converted):
    file, whole = save(tmp_path, "llama") / "tokenizer.model", train_sentencepiece()
    for length in [*range(0, 60), *range(len(whole) - 30, len(whole))]:
        file.write_bytes(whole[:length])
        with pytest.raises(ModelError, match=f"{file} is too short"):
            converted(tmp_path)


def test_damaged_merges_are_named(tmp_path, converted, caplog):
    merges = save(tmp_path, "opt") / "merges.txt"
    merges.write_text("#version: 0.2\nh e\nq qq\n")
    with pytest.raises(ModelError, match=f"line 3 of {merges}"):
        converted(tmp_path)
    merges.write_text("#version: 0.2\nh e\n")
    converted(tmp_path)
    assert f"{merges} seems too short" in caplog.text
    merges.unlink()
    with pytest.raises(ModelError, match=f"{merges} is missing"):
        converted(tmp_path)


def test_other_kinds_still_go_through_transformers(tmp_path):
    save(tmp_path, "llama", {"config.json": {"model_type": "mistral"}})
    assert_alike(Checkpoint(str(tmp_path)).tokenizer, tmp_path)


@pytest.mark.network
@pytest.mark.parametrize("model", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_published_vocabularies(tmp_path, converted, model, caplog):
    for file in Checkpoint(model).folder.iterdir():
        if file.suffix in (".json", ".txt") and file.name != "tokenizer.json":
            shutil.copy(file, tmp_path)
    assert_alike(converted(tmp_path), tmp_path)
    assert "too short" not in caplog.text

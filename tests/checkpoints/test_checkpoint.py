import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from flexspec import LLM, ModelError, PromptError
from flexspec.checkpoints import Checkpoint
from tests.support.models import byte_tokenizer, edited_copy


@pytest.fixture
def folder(tiny, tmp_path):
    return edited_copy(tiny(), tmp_path / "my model")


@pytest.mark.parametrize("name", ["./absent", "/no/such/model", "~/absent/model", "a/b/c", "a b"])
def test_a_mistyped_path_is_reported_as_a_path(name):
    with pytest.raises(ModelError, match=f"the model folder {name} does not exist"):
        Checkpoint(name)


def test_an_unknown_model_is_named(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="cannot find the model flexspec-tests/absent"):
        Checkpoint("flexspec-tests/absent")


def test_a_relative_folder_needs_no_network(folder, monkeypatch):
    monkeypatch.delattr("socket.socket")
    monkeypatch.chdir(folder.parent)
    assert Checkpoint(folder.name).safetensors_files == [folder / "model.safetensors"]


def test_a_file_or_a_folder_that_is_not_a_model(folder):
    with pytest.raises(ModelError, match="is a file"):
        Checkpoint(str(folder / "config.json"))
    with pytest.raises(ModelError, match=r"has no config\.json"):
        Checkpoint(str(folder.parent))


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json"])
@pytest.mark.parametrize("content", ["", '{"cut": ', "[]"])
def test_a_damaged_file_is_an_error(folder, name, content):
    (folder / name).write_text(content)
    with pytest.raises(ModelError, match=name.removesuffix(".json")):
        LLM(folder, backend="torch")


def test_a_drafters_tokenizer_is_never_read(tiny, folder):
    (folder / "tokenizer.json").write_text("damaged")
    assert LLM(tiny(), folder, backend="torch").generate("a", max_new_tokens=10).stats.tau == 9


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_like_clean_ones(backend, tiny, folder, encoding):
    for file in folder.glob("*.json"):
        file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    clean = LLM(tiny(), backend="torch").generate("Grüße", max_new_tokens=4)
    assert backend.llm(folder).generate("Grüße", max_new_tokens=4).token_ids == clean.token_ids


def test_the_generation_config_decides_eos(tiny, tmp_path):
    folder = edited_copy(
        tiny(),
        tmp_path / "m",
        config=dict(eos_token_id=1),
        generation_config=dict(eos_token_id=[2, 3]),
    )
    assert Checkpoint(str(folder)).eos_token_ids == [2, 3]
    (folder / "generation_config.json").unlink()
    assert Checkpoint(str(folder)).eos_token_ids == [1]


def test_saved_truncation_and_padding_do_not_change_a_prompt(folder):
    tokenizer = byte_tokenizer()
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=20)
    tokenizer.save(str(folder / "tokenizer.json"))
    assert len(Checkpoint(str(folder)).tokenizer.encode("abcdefg")) == 7


def test_new_text_keeps_its_leading_space(folder):
    tokenizer = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1}, unk_token="▁one"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.save(str(folder / "tokenizer.json"))
    assert Checkpoint(str(folder)).tokenizer.continuation([0], [1]) == " two"


def test_an_older_tokenizer_is_converted(tiny, tmp_path):
    folder = edited_copy(tiny("gpt2"), tmp_path / "gpt2")
    (folder / "tokenizer.json").unlink()
    with pytest.raises(PromptError, match=r"has no tokenizer\.json"):
        LLM(folder, backend="torch").generate("a b")
    (folder / "vocab.json").write_text(json.dumps(byte_tokenizer().get_vocab()))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    assert Checkpoint(str(folder)).tokenizer.encode("a b") == byte_tokenizer().encode("a b").ids

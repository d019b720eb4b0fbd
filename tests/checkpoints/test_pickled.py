import collections
import copy
import json
import os
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from flexspec import LLM, ModelError
from flexspec.checkpoints import Checkpoint
from tests.support import reference
from tests.support.hub_cache import add_to_hub_cache
from tests.support.models import edited_copy
from tests.support.pickles import save, save_pickled

PROMPT = [3, 1, 4, 1, 5]
both_formats = pytest.mark.parametrize("legacy", [False, True], ids=["zip", "legacy"])


@pytest.fixture
def file(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    return tmp_path / "pytorch_model.bin"


def opened(file):
    return Checkpoint(str(file.parent)).open_tensors()


class Payload:
    """Makes a folder when it is unpickled."""

    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


@both_formats
def test_every_layout_reads_as_torch_saved_it(file, legacy):
    base = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))
    saved = collections.OrderedDict(
        odd=torch.arange(3, dtype=torch.uint8),
        whole=base,
        shared=base,
        offset=base[2:5],
        transposed=base.T,
        strided=base[1::2, 1::3],
        expanded=base[3].expand(4, 8),
        scalar=base[5, 7],
        empty=base[:0],
        parameter=torch.nn.Parameter(base.half()),
        bfloat16=base.bfloat16()[1:].T,
        double=base.double(),
    )
    saved._metadata = {"": {"version": 1}}
    saved["double"].attribute = "set by a trainer"
    content = copy.copy(saved)
    content.update(note=b"bytes", size=base.shape, text="text", freqs_cis=base.cfloat())
    save(content, file, legacy)
    tensors = opened(file)
    for name, tensor in saved.items():
        values = tensors.read(name)
        assert f"torch.{values.dtype.name}" == str(tensor.dtype)
        assert values.flags.c_contiguous
        assert values.flags.aligned
        np.testing.assert_array_equal(values.astype(float), tensor.detach().double(), strict=True)
    assert "note" not in tensors
    assert tensors.problem("bfloat16", (8, 5)) is None
    assert "has type complex64" in tensors.problem("freqs_cis", (6, 8))
    assert "has type uint8" in tensors.problem("odd", (3,))
    assert "has shape (8, 6)" in tensors.problem("transposed", (6, 8))


@both_formats
def test_a_file_is_not_read_whole(file, legacy):
    save({str(i): torch.full([2**18], float(i)) for i in range(16)}, file, legacy)
    opened(file)  # imports what it needs
    tracemalloc.start()
    assert opened(file).read("7").mean() == 7
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < file.stat().st_size / 8


@both_formats
def test_a_file_cut_anywhere_is_named(file, legacy):
    save({"a": torch.ones(5), "b": torch.ones(9, 9)}, file, legacy)
    for length in range(file.stat().st_size - 1, -1, -7):
        os.truncate(file, length)
        with pytest.raises(ModelError, match=f"cannot read {file}.*Download it again"):
            opened(file)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"QK\x00", b"QK\x01", "outside its storage"),
        (b"QK\x00", b"QJ\xff\xff\xff\xff", "impossible size"),
        (b"K\x4dt", b"K\x4et", "missing or too short"),
    ],
)
def test_a_tensor_cannot_reach_other_bytes(file, old, new, message):
    torch.save({"a": torch.ones(0x4D)}, file)
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(old, new) if "pkl" in name else content)
    with pytest.raises(ModelError, match=message):
        opened(file)


def test_files_of_other_kinds(file):
    file.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ModelError, match="Git LFS"):
        opened(file)
    torch.save([torch.ones(1)], file)
    with pytest.raises(ModelError, match="dictionary of tensors"):
        opened(file)
    file.unlink()
    index = {"weight_map": {"a": "../other.bin"}}
    file.with_suffix(".bin.index.json").write_text(json.dumps(index))
    with pytest.raises(ModelError, match="outside its folder"):
        opened(file)


def test_both_backends_refuse_code_and_name_bad_shards_and_run_the_rest(backend, tiny, tmp_path):
    marker, weights = tmp_path / "ran", load_file(tiny() / "model.safetensors")
    pickle.loads(pickle.dumps(Payload(marker)))
    marker.rmdir()  # so the payload works
    bad = save_pickled(tiny(), tmp_path / "bad") / "pytorch_model.bin"
    for write in (
        lambda: save(weights | {"x": Payload(marker)}, bad, legacy=False),
        lambda: save(weights | {"x": Payload(marker)}, bad, legacy=True),
        lambda: bad.write_bytes(pickle.dumps(Payload(marker))),
    ):
        write()
        with pytest.raises(ModelError, match=f"{bad} is refused.*mkdir"):
            backend.llm(bad.parent)
        assert not marker.exists()

    broken = save_pickled(tiny(), tmp_path / "broken", shards=3)
    shard = broken / "pytorch_model-00002-of-00003.bin"
    os.truncate(shard, 9000)
    with pytest.raises(ModelError, match=f"{shard}: it is too short"):
        backend.llm(tiny(), draft=broken)
    shard.unlink()
    with pytest.raises(ModelError, match=f"{shard} is missing"):
        backend.llm(tiny(), draft=broken)

    target, draft = tiny(saved_as="bfloat16"), tiny(noise=0.08)
    llm = backend.llm(
        save_pickled(target, tmp_path / "target", shards=2),
        draft=save_pickled(draft, tmp_path / "draft", legacy=True),
    )
    result = llm.generate(PROMPT, mode="sequence", gamma=3, max_new_tokens=16)
    assert result.token_ids == reference.greedy(target, PROMPT, 16)
    steps, _ = reference.speculation(draft, PROMPT, result.token_ids, [1, 1, 1])
    assert result.stats.tokens_per_step == steps
    assert 1 < result.stats.tau < 4


def test_a_quantised_config_does_not_let_code_run(tiny, tmp_path):
    config = dict(quantization_config=dict(quant_method="bitsandbytes", load_in_8bit=True))
    folder = save_pickled(edited_copy(tiny(), tmp_path / "q", config=config), tmp_path / "bad")
    torch.save({"x": Payload(tmp_path / "ran")}, folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="mkdir"):
        LLM(folder, backend="torch")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("family", ["opt", "gpt2"])
def test_a_hub_checkpoint_of_the_bare_model_with_a_tied_head(tiny, tmp_path, hub_cache, family):
    """facebook/opt-13b and gpt2 were saved without the prefix of the causal model."""
    source = tiny(family, saved_as="float16")
    folder = save_pickled(source, tmp_path / "source", legacy=True)
    weights = load_file(source / "model.safetensors")
    save({n.partition(".")[2]: t for n, t in weights.items()}, folder / "pytorch_model.bin", True)
    add_to_hub_cache(hub_cache, "me/old", folder)
    result = LLM("me/old", backend="torch").generate(PROMPT, max_new_tokens=6)
    assert result.token_ids == reference.greedy(source, PROMPT, 6)


def test_only_the_pickles_are_fetched_where_the_hub_has_nothing_else(tiny, tmp_path, monkeypatch):
    remote, local = save_pickled(tiny(), tmp_path / "remote", shards=2), tmp_path / "local"
    (remote / "optimizer.bin").touch()
    local.mkdir()

    def download(name, allow_patterns, **_):
        for file in {file for pattern in allow_patterns for file in remote.glob(pattern)}:
            (local / file.name).symlink_to(file)
        return local

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    checkpoint = Checkpoint("me/old")
    assert not list(local.glob("*.bin"))
    assert "lm_head.weight" in checkpoint.open_tensors()
    assert sorted(local.glob("*.bin")) == checkpoint.weight_files

"""The command lines of the SpecInfer artifact's users, unchanged, on a cache in its layout."""

import functools
import os
import re
import shlex
import sys
import tomllib

import pytest
import transformers

from flexspec.cli import main
from flexspec.cli.upstream import meaning
from flexspec.cli.upstream.flags import parse_flags
from tests.device.install import Card, environment
from tests.support import reference
from tests.support.flexflow_cache import snapshot
from tests.support.process import CHECKOUT, succeed

from . import artifact_cache
from .scripts import profiles, records

SMOKE = (
    "incr_decoding -ll:cpu 4 -ll:util 4 -ll:gpu 1 -ll:fsize 8000 -ll:zsize 8000 "
    "-llm-model JackFram/llama-68m -cache-folder $CACHE -prompt test.json "
    "--max-requests-per-batch 1 --max-sequence-length 32 -tensor-parallelism-degree 1 --fusion "
    "-output-file smoke.txt"
)
SEQUENCE = (
    "spec_infer -ll:cpu 8 -ll:util 8 -ll:gpu 1 -ll:fsize 28000 -ll:zsize 40000 "
    "-llm-model huggyllama/llama-7b -ssm-model JackFram/llama-68m -cache-folder $CACHE "
    "-prompt test.json --max-requests-per-batch 1 --expansion-degree -1 "
    "-tensor-parallelism-degree 1 --fusion -output-file sequence.txt"
)
OFFLOAD = (
    "spec_infer -ll:cpu 8 -ll:util 8 -ll:gpu 1 -ll:fsize 21000 -ll:zsize 40000 "
    "-llm-model facebook/opt-13b -ssm-model facebook/opt-125m -cache-folder $CACHE "
    "-prompt test.json -offload -offload-reserve-space-size 500 --max-sequence-length 128 "
    "--max-requests-per-batch 1 -output-file offload.txt"
)
TREE = SEQUENCE.replace(" --expansion-degree -1", "").replace("sequence.txt", "tree.txt")
INCREMENTAL = (
    TREE.replace("spec_infer", "incr_decoding")
    .replace(" -ssm-model JackFram/llama-68m", "")
    .replace("tree.txt", "incr.txt")
)
CHAIN_WIDTHS, TREE_WIDTHS = [1] * 8, [1, 1, 3, 1, 1, 1, 1, 1]
# The command, its total length, and the widths of its drafts.
RUNS = {
    "smoke": (SMOKE, 32, None),
    "incremental": (INCREMENTAL, 128, None),
    "sequence": (SEQUENCE, 128, CHAIN_WIDTHS),
    "tree": (TREE, 128, TREE_WIDTHS),
    "offload": (OFFLOAD, 128, TREE_WIDTHS),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("artifact"))


class Models:
    def __init__(self, folder):
        self.sources = artifact_cache.build(folder)
        self.cache = folder / "flexflow_cache"
        self._files = snapshot(self.cache)

    def decoded(self, model_id, length):
        return _greedy(self.sources[model_id], length)

    def steps(self, target, drafter, length, widths):
        prompt, output = self.decoded(target, length)
        return 1 + len(reference.speculation(self.sources[drafter], prompt, output, widths)[0])

    def check(self, folder, stdout, command, length, widths):
        value = dict(re.findall(r"(-llm-model|-ssm-model|-output-file) (\S+)", command))
        target = value["-llm-model"]
        prompt, output = self.decoded(target, length)
        steps = self.steps(target, value["-ssm-model"], length, widths) if widths else len(output)
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.sources[target])
        [record], [profile] = records(folder / value["-output-file"]), profiles(stdout)
        assert (record.ids, len(record.ids), record.steps) == (prompt + output, length, steps)
        assert record.text == tokenizer.decode(record.ids, clean_up_tokenization_spaces=False)
        assert record.text.startswith(("<s> Three tips", "</s>Three tips"))
        assert profile == (1000000, steps, pytest.approx(record.latency, abs=0.1))
        assert snapshot(self.cache) == self._files


@functools.cache
def _greedy(source, length):
    prompt = artifact_cache.prompt_ids(source)
    return prompt, reference.greedy(source, prompt, length - len(prompt))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "test.json").write_text('["Three tips for staying healthy are: "]')
    return tmp_path


@pytest.fixture
def shell(models, folder):
    """Runs a line in bash, with this checkout's scripts on the path as pip would write them."""
    scripts = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["scripts"]
    for name, entry in scripts.items():
        module, function = entry.split(":")
        code = f"import sys, {module}; sys.exit({module}.{function}())"
        (folder / name).write_text(f'#!/bin/sh\n{shlex.join([sys.executable, "-c", code])} "$@"\n')
        (folder / name).chmod(0o755)

    def run(command, card):
        variables = {
            "PATH": os.pathsep.join([str(folder), card["PATH"]]),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(CHECKOUT), card.get("PYTHONPATH")])),
            "CACHE": str(models.cache),
            "HF_HUB_OFFLINE": "1",
        }
        return succeed("bash", "-c", command, cwd=folder, env=card | variables)

    return run


def test_the_cache_has_the_real_file_counts(models):
    ids = ["jackfram/llama-68m", "huggyllama/llama-7b", "facebook/opt-125m", "facebook/opt-13b"]
    files = [os.listdir(models.cache / "weights" / each / "half-precision") for each in ids]
    assert [len(names) for names in files] == [22, 292, 198, 646]
    assert "layers_31_feed_forward_w1_weight" in files[1]
    assert not list(models.cache.rglob("tokenizer.json"))


@pytest.mark.parametrize("pair", artifact_cache.PAIRS.values(), ids=artifact_cache.PAIRS)
def test_the_drafters_are_partly_right_and_a_tree_helps(models, pair):
    (target, _), (drafter, _) = pair
    tokens = len(models.decoded(target, 128)[1])
    chain, tree = (models.steps(target, drafter, 128, each) for each in (CHAIN_WIDTHS, TREE_WIDTHS))
    assert tokens / 6 < tree < chain < tokens / 2


@pytest.mark.parametrize("name", RUNS)
def test_on_the_engine(models, folder, shell, engine_environment, name):
    done = shell(RUNS[name][0], engine_environment)
    models.check(folder, done.stdout, *RUNS[name])
    assert "(flexflow, " in done.stderr
    assert "ignoring" not in done.stderr


@pytest.mark.parametrize("name", RUNS)
def test_on_torch(models, folder, monkeypatch, capsys, name):
    monkeypatch.chdir(folder)
    words = [str(models.cache) if word == "$CACHE" else word for word in RUNS[name][0].split()]
    assert main([*words, "--backend", "torch"]) == 0
    stdout, stderr = capsys.readouterr()
    models.check(folder, stdout, *RUNS[name])
    assert "(torch, " in stderr


@pytest.mark.emulated
def test_a_pool_larger_than_the_card_gets_a_size_that_fits(models, folder, shell, engine_arch):
    command = SMOKE.replace("-ll:fsize 8000", "-ll:fsize 70000") + " --verbose"
    done = shell(f"flexspec {command}", environment(Card(engine_arch, memory=32760)))
    assert re.search(r"-ll:fsize\) is 70000 MiB.* 28000 fits", done.stderr)
    assert "dtype float16" in done.stderr
    models.check(folder, done.stdout, command, 32, None)


def test_a_pool_smaller_than_the_target_offloads_it(models, folder, shell, engine_environment):
    short = OFFLOAD.replace("length 128", "length 32")
    refused = shell("! " + short.replace("fsize 21000", "fsize 1"), engine_environment)
    least = re.search(r"raise that ceiling to (\d+)", refused.stderr)[1]
    command = short.replace("fsize 21000", f"fsize {least}")
    done = shell(command, engine_environment)
    assert re.search(r"offloading \d+ of the 40 layers of facebook/opt-13b", done.stderr)
    models.check(folder, done.stdout, command, 32, TREE_WIDTHS)


def _meaning(command):
    """All that decides a run's output, for one prompt."""
    program, *words = shlex.split(command)
    flags = parse_flags(program, words)
    loading = meaning.loading_options(flags)
    kept = {name: loading[name] for name in ("model", "draft", "dtype", "offload")}
    length = min(128, flags.max_sequence_length), flags.max_length, flags.max_new_tokens
    return kept, meaning.decoding_options(flags), length, flags.prompt, flags.output_file


def test_both_runbooks_shorten_the_five_commands_without_changing_them(capsys):
    english, chinese = (
        re.findall(r"^```sh\n(.*?)^```", (CHECKOUT / "docs" / page).read_text(), re.S | re.M)
        for page in ("runbook.md", "runbook.zh.md")
    )
    assert english == chinese
    short = re.findall(r"^(?:incr_decoding|spec_infer) .*", "".join(english), re.M)
    assert [_meaning(each) for each in short] == [_meaning(each) for each, *_ in RUNS.values()]
    assert capsys.readouterr().err == ""  # no flag was unknown


@pytest.mark.parametrize("page", ["runbook.md", "runbook.zh.md"])
def test_the_runbooks_list_every_flag(page, capsys):
    with pytest.raises(SystemExit):
        main(["spec_infer", "--help"])
    flags = set(re.findall(r"(?<= )--?[\w:-]{3,}", capsys.readouterr().out)) - {"--help"}
    documented = re.findall(r"`(-[\w:-]+)", (CHECKOUT / "docs" / page).read_text())
    assert set(documented) - {"--benchmarking"} == flags

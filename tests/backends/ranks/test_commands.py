"""The commands under torchrun with --tensor-parallel: rank 0 alone reads, prints and writes."""

import json
import signal

import psutil
import pytest

from tests.bench.support import figures_of, results, turns_of
from tests.cli.upstream.scripts import profiles, records
from tests.support import chat, reference

from . import jobs

pytestmark = pytest.mark.needs("transformers>=5.27")

COUNT = 12


@pytest.fixture(scope="module")
def pair(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    models = (tiny(noise=noise, num_key_value_heads=2) for noise in (0, 0.08))
    return [chat.save_chatty(each, folder / str(i)) for i, each in enumerate(models)]


def command(name, pair, *flags, degree=2):
    models = "--model", pair[0], "--draft", pair[1], "--max-new-tokens", COUNT
    return "-m", "flexspec", name, *models, "--tensor-parallel", degree, *flags


@pytest.mark.gpus(2)
def test_generate_reads_and_prints_once_and_exits_cleanly(request, tmp_path, pair):
    """With --gpu, over NCCL."""
    hides_cards = not request.config.getoption("gpu")
    flags = command("generate", pair, "--prompt-file", "-", "--json", "--mode", "tree")
    done = jobs.run(tmp_path, *flags, typed="One\nAnd another\n", hides_cards=hides_cards)
    assert done.returncode == 0, done.stderr
    first, second = map(json.loads, done.stdout.splitlines())
    for each in (first, second):
        assert each["token_ids"] == reference.greedy(pair[0], each["prompt_token_ids"], COUNT)
    assert max(first["stats"]["tau"], second["stats"]["tau"]) > 1
    assert done.stderr.count("2 prompts, 24 tokens") == 1
    assert done.stderr.count("Loading weights:   0%") == 2  # the target and the drafter
    assert "Traceback" not in done.stderr


def test_spec_infer_writes_each_record_once(tmp_path, pair):
    (tmp_path / "prompts.json").write_text('["Hi"]')
    flags = (
        f"-m flexspec spec_infer -llm-model {pair[0]} -ssm-model {pair[1]} -prompt prompts.json "
        f"-tensor-parallelism-degree 2 -output-file out.txt --max-new-tokens {COUNT}"
    )
    done = jobs.run(tmp_path, *flags.split())
    assert done.returncode == 0, done.stderr
    [record], [_] = records(tmp_path / "out.txt"), profiles(done.stdout)
    assert record.ids[-COUNT:] == reference.greedy(pair[0], record.ids[:-COUNT], COUNT)
    assert record.steps < COUNT


def test_an_error_is_printed_once(tmp_path, pair):
    done = jobs.run(tmp_path, *command("generate", pair, "Hi", degree=4))
    assert (done.returncode, done.stdout) == (1, "")
    [error] = [line for line in done.stderr.splitlines() if line.startswith("flexspec:")]
    assert "tensor_parallel is 4, but torchrun started 2 ranks" in error


def test_chat_outlasts_a_bad_turn_and_ends_at_ctrl_c(tmp_path, pair):
    with jobs.job(tmp_path, *command("chat", pair, "--json")) as process:
        answers = []
        for typed in ("Hi\n", f"{'long ' * 99}\nMore\n"):
            process.stdin.write(typed)
            process.stdin.flush()
            answers.append(json.loads(process.stdout.readline()))
        family = [own := psutil.Process(process.pid), *own.children(recursive=True)]
        [launcher] = [each for each in family if "torch.distributed.run" in each.cmdline()]
        launcher.send_signal(signal.SIGINT)
        process.wait(600)
        done = jobs.finish(process)
    first = chat.answer(pair[0], chat.turns("Hi"), COUNT)[1]
    second = chat.answer(pair[0], chat.turns("Hi", first, "More"), COUNT)[1]
    assert [each["text"] for each in answers] == [first, second]
    assert answers[1]["stats"]["cached_tokens"] > COUNT
    said = [line for line in done.stderr.splitlines() if line.startswith("flexspec:")]
    assert (len(said), "does not fit" in said[0], said[1]) == (2, True, "flexspec: interrupted")
    assert "SIGKILL" not in done.stderr  # torchrun's answer to a rank that lingers


def test_bench_makes_two_workers_of_four_ranks(tmp_path, pair):
    (tmp_path / "prompts.txt").write_text("".join(f"Prompt {n}\n" for n in range(6)))
    flags = "--prompts", "prompts.txt", "--methods", "tree,drafter", "--warm-up", 2
    done = jobs.run(tmp_path, *command("bench", pair, *flags), ranks_a_node=4)
    assert done.returncode == 0, done.stderr
    run = results(tmp_path / "flexspec-bench.json")
    assert [worker["tensor_parallel"] for worker in run["workers"]] == [2, 2]
    assert {sample["worker"] for sample in run["samples"]} == {0, 1}
    turns = turns_of(run, "tree")
    assert len(turns) == 6
    for turn in turns:
        assert turn["token_ids"] == reference.greedy(pair[0], turn["prompt_token_ids"], COUNT)
    assert figures_of(run, "tree")["tau"]["pooled"] > 1
    assert done.stdout.count("no GPU, tensor parallel 2") == 1
    assert "flexspec: error" not in done.stderr

import io
import json

import pytest

from flexspec import LLM, Piece
from flexspec.cli import main
from flexspec.cli.terminal import echo, write
from tests.support import reference
from tests.support.models import byte_tokenizer


@pytest.fixture
def flexspec(tiny, capsys):
    def run(*arguments):
        capsys.readouterr()
        try:
            status = main(["generate", "--model", str(tiny()), "--backend", "torch", *arguments])
        except SystemExit as stopped:
            status = stopped.code
        return status, *capsys.readouterr()

    return run


def test_json_holds_the_whole_result(flexspec, tiny):
    options = ["--draft", str(tiny()), "--tree", "2,1", "--max-new-tokens", "7", "--json"]
    status, stdout, stderr = flexspec("Hi", *options)
    result = json.loads(stdout)
    assert status == 0
    assert result["token_ids"] == reference.greedy(tiny(), byte_tokenizer().encode("Hi").ids, 7)
    assert (result["mode"], result["stats"]["tau"]) == ("tree", 3)
    assert "tau 3.00 over 2 steps" in stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([""], 1, "the prompt is empty"),
        (["Hi", "--draft", "./absent"], 1, "./absent does not exist"),
        (["Hi", "--mode", "tree"], 2, "needs a drafter"),
        (["Hi", "--tree", "1,x"], 2, "not a list of whole numbers"),
        ([], 2, "give either a prompt, or --prompt-file"),
        (["Hi", "--prompt-file", "x"], 2, "give either"),
        (["--prompt-file", "absent.txt"], 1, "cannot read absent.txt"),
        (["Hi", "Ho", "--colour"], 2, "single prompt"),
        (["Hi", "--quantization-config", "4bit"], 2, "is not JSON"),
        (["Hi", "--max-new"], 2, "unrecognized arguments: --max-new"),
    ],
)
def test_errors_are_one_message_on_stderr(flexspec, arguments, status, message):
    found, stdout, stderr = flexspec(*arguments)
    assert (found, stdout) == (status, "")
    assert message in stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("terminal", "encoding", "expected"),
    [
        (True, "utf-8", "é\\x1b[2J\t\n"),
        (False, "utf-8", "é\x1b[2J\t\n"),
        (False, "ascii", "\\xe9\x1b[2J\t\n"),
    ],
)
def test_text_stays_text(terminal, encoding, expected):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    stream.isatty = lambda: terminal
    write(stream, "é\x1b[2J\t")
    assert stream.buffer.getvalue().decode() == expected


def test_a_line_ending_that_spans_two_pieces_is_not_escaped(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "utf-8")
    stream.isatty = lambda: True
    monkeypatch.setattr("sys.stdout", stream)
    list(echo((Piece(text, [0], False) for text in ("a\r", "", "\nb\r", "c\r")), False))
    assert stream.buffer.getvalue() == b"a\r\nb\\x0dc\\x0d\n"


def test_sampling_several_drafters_and_stops_reach_the_model(flexspec, tiny):
    llm = LLM(tiny(), [tiny(noise=0.08), "ngram"], backend="torch")
    options = dict(gamma=3, temperature=1.5, top_k=20, top_p=0.9, seed=4, max_new_tokens=30)
    text = llm.generate("Hi", **options).text
    stop = next(character for character in text[8:] if character.isalnum())
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    drafts = ["--draft", str(tiny(noise=0.08)), "--draft", "ngram"]
    status, stdout, _ = flexspec("Hi", *drafts, *flags, "--stop", stop, "--stop", "never")
    assert (status, stdout) == (0, text.partition(stop)[0] + "\n")


def test_many_prompts_come_out_in_order_with_a_progress_bar(flexspec, tiny, tmp_path):
    prompts = ["One", "Two words", "3"]
    texts = [reference.greedy(tiny(), byte_tokenizer().encode(each).ids, 6) for each in prompts]
    (tmp_path / "prompts.json").write_text(json.dumps(prompts))
    options = ["--max-new-tokens=6", f"--stop-token-ids={texts[1][0]}", "--max-batch=2", "--json"]
    for source in (prompts, ["--prompt-file", str(tmp_path / "prompts.json")]):
        status, stdout, stderr = flexspec(*source, *options)
        found = [json.loads(line)["token_ids"] for line in stdout.splitlines()]
        assert (status, found) == (0, [texts[0], texts[1][:1], texts[2]])
        assert "3/3" in stderr
        assert "3 prompts, 13 tokens" in stderr

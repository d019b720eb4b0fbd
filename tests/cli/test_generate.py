import io
import json

import pytest

from flexspec.cli import main
from flexspec.cli.terminal import write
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
        (["Hi", "--draft", "a", "--draft", "b"], 2, "only once"),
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

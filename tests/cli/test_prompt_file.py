import pytest

from flexspec import PromptError
from flexspec.cli.prompt_file import read_prompts

PROMPTS = ["Tips: ", "世界\u2028, é"]
FILES = {
    "prompts.txt": "Tips: \n\n世界\u2028, é\n",
    "prompts.JSON": '[\n  "Tips: ",\n  "世界\u2028, é"\n]\n',
    "prompts.jsonl": '"Tips: "\n  \n"世界\u2028, é"',
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(FILES[name], encoding, newline=newline)
    assert read_prompts(str(tmp_path / name)) == PROMPTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"\n \n", "holds no prompts"),
        ("a.txt", b"fine\ncaf\xe9\n", "line 2: this is not UTF-8"),
        ("a.csv", b"prompt\nHi\n", "is a table"),
        ("a.json", b'[\n"a",\n]', "line [23]: this is not JSON"),
        ("a.json", b'{"prompt": "a"}', "must hold a list"),
        ("a.json", b"[1, 2]", "item 0: a prompt is some text or a list of token ids, not 1"),
        ("a.jsonl", b'"a"\n\n{"turns": ["b"]}', "line 3: a prompt is"),
        ("a.jsonl", b'["a", "b"]', "line 1: a prompt is"),
        ("a.jsonl", b'"a"\nb', "line 2: this is not JSON"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(PromptError, match=message):
        read_prompts(str(tmp_path / name))

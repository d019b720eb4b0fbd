from types import MappingProxyType

import pytest

from flexspec import PromptError
from flexspec.checkpoints import check_messages

HELLO = {"role": "user", "content": "Hello"}


@pytest.mark.parametrize("messages", [[], "Hello", HELLO, None])
def test_a_conversation_is_a_list_of_messages(messages):
    with pytest.raises(PromptError, match=r"chat 3 is .*give a list of one or more messages"):
        check_messages(messages, "chat 3")


@pytest.mark.parametrize(
    ("message", "fix"),
    [
        ("Hello", "give a dict"),
        ({"from": "human", "value": "Hello"}, 'needs a "role"'),
        ({"role": 1, "content": "Hello"}, 'needs a "role"'),
        ({"role": "user", "text": "Hello"}, 'no "content"'),
        ({"role": "assistant", "content": None, "tool_calls": []}, 'no "content"'),
        ({"role": "user", "content": 5}, "give text"),
        ({"role": "user", "content": {"type": "text", "text": "Hello"}}, "give text"),
        ({"role": "user", "content": b"Hello"}, "type bytes"),
        ({"role": "user", "content": ["Hello"]}, "give each part as"),
        ({"role": "user", "content": [{"type": "text"}]}, "give each part as"),
        ({"role": "user", "content": [{"type": "image", "path": "a.png"}]}, "only text"),
        ({"role": "user", "content": "\udcff"}, "not valid UTF-8"),
        ({"role": "assistant", "tool_calls": [{"name": "\ud800"}]}, "not valid UTF-8"),
    ],
)
def test_a_bad_message_is_named_with_its_fix(message, fix):
    with pytest.raises(PromptError, match=f"chat 3: message 1 .*{fix}"):
        check_messages([HELLO, message], "chat 3")


def test_any_mapping_becomes_a_dict_without_its_empty_fields():
    call = {"role": "assistant", "tool_calls": [{"name": "add"}]}
    checked = check_messages((MappingProxyType(HELLO), call | {"content": None}), "chat")
    assert checked == [HELLO, call]
    assert type(checked[0]) is dict

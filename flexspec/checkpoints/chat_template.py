"""From a conversation to the text of a prompt, as transformers' apply_chat_template does it."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ..errors import ModelError, OptionError, PromptError
from .messages import Message, check_messages, plain_data

if TYPE_CHECKING:
    from .jinja import Program

_THINKING_SWITCHES = {"enable_thinking", "thinking"}
_SET_BY_RENDER = {"messages", "add_generation_prompt"}
_LISTS_OF_DICTS = ("tools", "documents")


class ChatTemplate:
    def __init__(self, model: str, sources: dict[str, str], special_tokens: dict[str, str]) -> None:
        """`sources` holds templates by name: "default", and "tool_use" for chats with tools."""
        self._model, self._sources, self._special_tokens = model, sources, special_tokens
        self._programs: dict[str, Program] = {}
        if "default" in sources:
            self._program("default")  # a broken template is reported before any message is typed

    def render(
        self,
        messages: list[Message],
        thinking: bool | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt for the assistant's next turn. Encode it without adding special tokens."""
        messages = [_share_reasoning(message) for message in check_messages(messages, "the chat")]
        given = _check_options({} if options is None else options)
        with_tools = "tools" in given and "tool_use" in self._sources
        program = self._program("tool_use" if with_tools else "default")
        for name in given:
            if name not in program.inputs:
                raise self._unread(f"never reads {name!r}", program)
        if thinking is not None:
            given |= self._switches(thinking, program, given)
        variables = dict.fromkeys(_LISTS_OF_DICTS) | self._special_tokens | given

        def run(messages: list[Message]) -> str:
            return program.run(variables | {"messages": messages, "add_generation_prompt": True})

        return run(_join_unread_parts(messages, run))

    def _program(self, name: str) -> "Program":
        from .jinja import Program

        if name not in self._sources:
            raise ModelError(
                f"{self._model} has chat templates named {', '.join(self._sources)}, but no "
                "default: save the one to use as chat_template.jinja in the model's folder"
            )
        if name not in self._programs:
            self._programs[name] = Program(self._sources[name], self._model)
        return self._programs[name]

    def _switches(
        self, thinking: bool, program: "Program", given: dict[str, Any]
    ) -> dict[str, bool]:
        if not isinstance(thinking, bool):
            raise OptionError(f"thinking is {thinking!r}: give True, False or None")
        switches = sorted(_THINKING_SWITCHES & program.inputs)
        if not switches:
            raise self._unread("has no thinking switch", program)
        for name in switches:
            if given.get(name, thinking) != thinking:
                raise OptionError(
                    f"thinking is {thinking}, but the template option {name} is {given[name]!r}: "
                    "give only one of them"
                )
        return dict.fromkeys(switches, thinking)

    def _unread(self, problem: str, program: "Program") -> OptionError:
        names = ", ".join(sorted(program.inputs - _SET_BY_RENDER)) or "only the messages"
        return OptionError(
            f"the chat template of {self._model} {problem}, so leave that option out. "
            f"It reads {names}."
        )


def _check_options(options: object) -> dict[str, Any]:
    if not isinstance(options, Mapping):
        raise OptionError(f"the template options are {options!r}: give a dict of names and values")
    checked = {}
    for name, value in options.items():
        if name in _SET_BY_RENDER:
            raise OptionError(f"{name} is not a template option: the chat itself sets it")
        if name in _LISTS_OF_DICTS and value is None:
            continue
        try:
            checked[name] = value = plain_data(value)
        except ValueError as error:
            raise OptionError(f"the template option {name} {error}") from error
        if name in _LISTS_OF_DICTS and not (
            isinstance(value, list) and all(isinstance(item, dict) for item in value)
        ):
            raise OptionError(f"the template option {name} must be a list of dicts")
    return checked


def _share_reasoning(message: Message) -> Message:
    """Clients have three names for a turn's reasoning, and templates read two of them."""
    for name in ("reasoning_content", "thinking", "reasoning"):
        if name in message:
            return {"thinking": message[name]} | message | {"reasoning_content": message[name]}
    return message


def _join_unread_parts(
    messages: list[Message], run: Callable[[list[Message]], str]
) -> list[Message]:
    """Turn a list of parts into one text wherever the template cannot read the list.

    Such a template fails, drops the list or prints its repr. A trial with a marker in each part
    shows all three, since a repr escapes the marker's private-use characters.
    """
    markers = {
        i: [f"\ue000{i}.{j}\ue000" for j in range(len(message["content"]))]
        for i, message in enumerate(messages)
        if isinstance(message.get("content"), list)
    }
    if not markers:
        return messages
    marked, fitted = list(messages), list(messages)
    for i, texts in markers.items():
        marked[i] = messages[i] | {"content": [{"type": "text", "text": text} for text in texts]}
    try:
        trial = run(marked)
    except PromptError:
        trial = ""
    for i, texts in markers.items():
        if not texts or not all(text in trial for text in texts):
            joined = "".join(part["text"] for part in messages[i]["content"])
            fitted[i] = messages[i] | {"content": joined}
    return fitted

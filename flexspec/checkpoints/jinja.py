"""The dialect of Jinja that chat templates are written in."""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, meta, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..errors import ModelError, PromptError

_REPAIR = "Correct the template, or format the prompt yourself and use generate."


class Program:
    """A compiled template. It comes with a download, so it runs in a sandbox."""

    def __init__(self, source: str, model: str) -> None:
        self._subject = f"the chat template of {model}"
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=_format_now)
        try:
            self.inputs = _inputs(environment.parse(source))
            self._template = environment.from_string(source)
        except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
            line = f"line {error.lineno}: " if isinstance(error, TemplateSyntaxError) else ""
            cause = str(error).splitlines()[0].rstrip(".")
            raise ModelError(
                f"{self._subject} does not compile: {line}{cause}. {_REPAIR}"
            ) from error

    def run(self, variables: dict[str, Any]) -> str:
        try:
            return self._template.render(variables)
        except SecurityError as error:
            raise ModelError(f"{self._subject} breaks the sandbox: {error} {_REPAIR}") from error
        except Exception as error:  # an expression in a template can raise anything
            raise PromptError(f"{self._subject} cannot render these messages: {error}") from error


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's words for training, and adds no text."""

    tags = {"generation"}  # noqa: RUF012  (Jinja declares it as an instance variable)

    def parse(self, parser: Parser) -> nodes.Node:
        parser.stream.expect("name:generation")
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _inputs(tree: nodes.Template) -> set[str]:
    """The variables that a template takes from its caller."""
    # Jinja also reports a template's own variables when they are set inside a branch. Those are
    # set before they are read, and the template never asks whether they came with a value.
    first_use: dict[str, str] = {}
    for name in tree.find_all(nodes.Name):
        first_use.setdefault(name.name, name.ctx)
    expected = {name for name, use in first_use.items() if use == "load"} | {"tools", "documents"}
    for check in tree.find_all((nodes.Test, nodes.Filter)):
        match check:
            case (
                nodes.Test(name="defined" | "undefined", node=nodes.Name(name=checked))
                | nodes.Filter(name="default" | "d", node=nodes.Name(name=checked))
            ):
                expected.add(checked)
    for assignment in tree.find_all(nodes.Assign):
        mentions = [name.name for name in assignment.find_all(nodes.Name)]
        if mentions and mentions[0] in mentions[1:]:  # as in {% set effort = effort or "low" %}
            expected.add(mentions[0])
    return meta.find_undeclared_variables(tree) & expected


def _to_json(value: object, ensure_ascii: bool = False, indent: Any = None, **layout: Any) -> str:
    # Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


def _refuse(message: object) -> NoReturn:
    raise TemplateError(str(message))


def _format_now(format: str) -> str:
    return datetime.now().strftime(format)

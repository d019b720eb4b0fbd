"""Reads one kernel out of cuobjdump's PTX listing."""

import re
from dataclasses import dataclass, field

VARIABLE = re.compile(
    r"(?P<extern>\.extern )?\.(?P<space>shared|local|global|const) (?:\.align (?P<align>\d+) )?"
    r"\.[a-z](?P<bits>\d+) (?P<name>[\w$]+)(?:\[(?P<count>\d*)\])?(?: = (?P<values>[^;]*))?;"
)
PARAMETER = re.compile(r"\.[a-z](\d+) [^,]*?(\w+_param_\d+)(?:\[(\d+)\])?")
STATEMENT = re.compile(r"(?:@(\S+) )?([\w.:]+) ?(.*)")
OPERAND = re.compile(r"\{[^}]*\}|[^,{ ][^,]*")


class UnsupportedError(Exception):
    """Something that the emulated device does not implement."""


@dataclass
class Variable:
    name: str
    space: str
    align: int
    size: int
    values: str
    dynamic: bool


@dataclass
class Statement:
    opcode: str = ""
    operands: list = field(default_factory=list)
    guard: str = ""
    label: str = ""
    barrier: int = 0
    """Its number among the kernel's barriers, from 1, if it is one."""


@dataclass
class Kernel:
    parameters: dict
    """The bytes of each, by name."""
    variables: list
    statements: list

    @property
    def barriers(self):
        return [each for each in self.statements if each.opcode.startswith("bar.")]


def parse_kernel(listing, name):
    text = re.sub(r"//.*", "", listing)
    start = text.find(f".entry {name}(")
    if start < 0:
        raise UnsupportedError(f"no PTX for kernel {name}")
    opening = text.index("{", start)
    body = text[opening + 1 : _closing_brace(text, opening)]
    module = text[max(text.rfind(".version", 0, start), 0) : start]
    outside_kernels = module.split(".entry ")[0]
    variables = [
        _variable(match)
        for match in VARIABLE.finditer(outside_kernels + body)
        if re.search(rf"{re.escape(match['name'])}\b", body)
    ]
    parameters = {
        name: int(bits) // 8 * int(count or 1)
        for bits, name, count in PARAMETER.findall(text[start:opening])
    }
    kernel = Kernel(parameters, variables, list(_statements(body)))
    for number, statement in enumerate(kernel.barriers, start=1):
        statement.barrier = number
    return kernel


def _closing_brace(text, opening):
    depth = 0
    for brace in re.compile("[{}]").finditer(text, opening):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    raise UnsupportedError("the PTX ends inside a kernel")


def _variable(match):
    return Variable(
        name=match["name"],
        space=match["space"],
        align=int(match["align"] or 8),
        size=int(match["bits"]) // 8 * int(match["count"] or 1),
        values=match["values"] or "{}",
        dynamic=bool(match["extern"]),
    )


def _statements(body):
    for raw in re.sub(r"(\$\w+):", r"\1:;", body).split(";"):
        text = " ".join(raw.split()).lstrip("{} ")
        if text.endswith(":"):
            yield Statement(label=text[:-1])
        elif text.startswith(".param"):
            yield Statement("declare", [text.split()[-1]])
        elif text and not text.startswith("."):
            guard, opcode, rest = STATEMENT.fullmatch(text).groups()
            yield Statement(opcode, [part.strip() for part in OPERAND.findall(rest)], guard or "")

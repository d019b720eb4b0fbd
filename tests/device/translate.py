"""A PTX kernel as a C++ function that runs one thread until it ends or has to wait for others."""

from .instructions import Instruction, identifier
from .ptx import UnsupportedError


def translate(kernel):
    symbols, tables, shared_bytes, local_bytes = _lay_out(kernel)
    instructions = [
        Instruction(statement, symbols, index)
        for index, statement in enumerate(kernel.statements, start=1)
    ]
    read = set().union(*(instruction.reads for instruction in instructions))
    written = set().union(*(instruction.writes for instruction in instructions))
    if unknown := read - written:
        raise UnsupportedError(f"unsupported PTX operand: {', '.join(sorted(unknown))}")
    saved = _live_across_pauses(instructions)
    pauses = [instruction.index for instruction in instructions if instruction.pauses]
    return "\n".join(
        [
            '#include "kernel.h"',
            *tables,
            "struct Saved{",
            *(f"uint64_t {register};" for register in sorted(saved)),
            f"alignas(16) char local[{local_bytes}];}};",
            "static inline void step(Launch&__restrict launch,Thread&__restrict thread,",
            "Saved&__restrict saved){",
            *(f"uint64_t&{register}=saved.{register};" for register in sorted(saved)),
            *(f"uint64_t {register};" for register in sorted(written - saved)),
            "switch(thread.pc){",
            *(f"case {index}:goto resume{index};" for index in pauses),
            "}",
            *(instruction.code for instruction in instructions),
            "thread.state=kDone;}",
            f"PARAMETERS({','.join(map(str, [*kernel.parameters.values(), 0]))})",
            f"BARRIERS({len(kernel.barriers)})",
            f"KERNEL(Saved,step,{shared_bytes},{int(bool(pauses))})",
        ]
    )


def _round_up(size, align):
    return -(-size // align) * align


def _lay_out(kernel):
    symbols = {name: f"uint64_t(launch.arguments[{i}])" for i, name in enumerate(kernel.parameters)}
    tables, used = [], {"shared": 0, "local": 0}
    bases = {"shared": "launch.shared", "local": "uint64_t(saved.local)"}
    # Dynamic shared memory follows the static part.
    for variable in sorted(kernel.variables, key=lambda variable: variable.dynamic):
        if variable.space in used:
            offset = _round_up(used[variable.space], variable.align)
            symbols[variable.name] = f"({bases[variable.space]}+{offset})"
            used[variable.space] = offset + (0 if variable.dynamic else variable.size)
        else:
            name = identifier(variable.name)
            tables.append(f"TABLE({name},{variable.size},{variable.values})")
            symbols[variable.name] = f"uint64_t({name})"
    return symbols, tables, used["shared"], max(used["local"], 1)


def _live_across_pauses(instructions):
    """The registers that must outlast a barrier or shuffle. The rest can be C++ locals."""
    labels = {each.statement.label: i for i, each in enumerate(instructions)}
    live = [frozenset()] * (len(instructions) + 1)
    changed = True
    while changed:
        changed = False
        for i, each in reversed(list(enumerate(instructions))):
            guarded = each.statement.guard
            after = live[i + 1] if guarded or not (each.jump or each.name == "ret") else frozenset()
            if each.jump:
                after |= live[labels[each.jump]]
            before = (after if guarded else after - each.writes) | each.reads
            changed |= before != live[i]
            live[i] = before
    return set().union(*(live[i + 1] for i, each in enumerate(instructions) if each.pauses))

"""Reads a run's output as users' scripts do."""

import re
from dataclasses import dataclass

_RECORD = re.compile(
    r"end-to-end latency: (\d+\.\d{3})\nnum decoding steps: (\d+)\ntoken IDs: (\d+(?:,\d+)*)\n"
)
_PROFILE = re.compile(r"\[Profile\] guid\((\d+)\) llm_decoding_steps\((\d+)\) latency\((\d+\.\d)\)")


@dataclass
class Record:
    latency: float
    steps: int
    ids: list[int]
    text: str


def records(file):
    before, *fields = _RECORD.split(file.read_bytes().decode())
    assert before == ""
    return [
        Record(float(latency), int(steps), [int(token) for token in ids.split(",")], text)
        for latency, steps, ids, text in zip(*[iter(fields)] * 4, strict=True)
    ]


def profiles(stdout):
    """(guid, steps, latency) of each line that grep would take for a profile."""
    lines = [_PROFILE.fullmatch(line) for line in stdout.split("\n") if "[Profile]" in line]
    return [(int(line[1]), int(line[2]), float(line[3])) for line in lines]

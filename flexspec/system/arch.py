"""GPU architectures as integers: compute capability 8.9 is 89."""

import re


def parse_arch(text: str) -> int:
    match = re.fullmatch(r"(?:sm_?|compute_)?([1-9][0-9]?)\.?([0-9])", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a GPU architecture such as 89, 8.9 or sm_89")
    return int(match[1] + match[2])


def serves(built: int, card: int) -> bool:
    """Whether a cubin runs on a card. PTX does not count, since a driver may refuse it."""
    return built // 10 == card // 10 and built <= card

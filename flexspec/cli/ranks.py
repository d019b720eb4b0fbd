"""A command under torchrun: rank 0 runs it, and the others only compute."""

import signal
from collections.abc import Callable

from ..backends import ranks


def on_rank_0(degree: int | None, run: Callable[[], None]) -> int:
    """Without torchrun or tensor parallelism, it simply runs. Returns the exit status."""
    team = ranks.team_for(degree)
    if team and not team.is_leader:
        return follow(team)
    if team:
        team.shares_calls = False
    run()
    return 0


def follow(team: ranks.Team, is_over: Callable[[], bool] = bool) -> int:
    try:
        team.follow(is_over)
    except KeyboardInterrupt:  # rank 0 says so
        return 128 + signal.SIGINT
    return 0

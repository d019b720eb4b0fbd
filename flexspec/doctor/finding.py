from dataclasses import dataclass, field
from typing import Any, Literal

from ..system.obstacles import Obstacle

Status = Literal["ok", "warn", "fail"]


@dataclass
class Finding:
    name: str
    status: Status
    """Only fail blocks a run."""
    summary: str
    fix: str | None = None
    details: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    """The values behind the words, for scripts."""

    def add(self, status: Status, problem: str, fix: str) -> None:
        """The gravest problem is the summary, and whatever else was found is a detail."""
        order = ["ok", "warn", "fail"]
        if order.index(status) > order.index(self.status):
            self.details.insert(0, self.summary)
            self.status, self.summary, self.fix = status, problem, fix
        else:
            self.details.append(f"{problem}. {fix}")

    def add_obstacle(self, obstacle: Obstacle) -> None:
        self.add("warn" if obstacle.allows_fallback else "fail", obstacle.reason, obstacle.fix)

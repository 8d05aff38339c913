"""What the processes of one job have in common: the processors, the memory budget, and the search for children."""

import os
import threading

from unleak.supervisor.backlog import Backlog
from unleak.supervisor.children import Children

_PROCESSORS_PER_WALK, _MOST_WALKS = 8, 4
_FAVOURED = 4


class Common:
    def __init__(self, top: int) -> None:
        self.children = Children(top)
        self.walks = threading.Semaphore(min(max((os.cpu_count() or 1) // _PROCESSORS_PER_WALK, 1), _MOST_WALKS))
        self.backlogs: list[Backlog] = []

    def with_copies(self) -> list[Backlog]:
        return [backlog for backlog in list(self.backlogs) if backlog.pids()]

    def budget_share(self, backlog: Backlog) -> float:
        """Of many processes the first few share half, since equal parts would be too small for any verdict."""
        sharers = self.with_copies()
        if len(sharers) <= 2 * _FAVOURED:
            return 1 / max(len(sharers), 1)
        return 0.5 / (_FAVOURED if backlog in sharers[:_FAVOURED] else len(sharers) - _FAVOURED)

"""Pairs each allocation in the log with its release, and finds where each mark lies among them."""

from collections import Counter, deque

from unleak.frameworks.training import AllocationLog
from unleak.peak_data import NEVER, TICK, Address, Allocation, Block, Mark, NodeEvent, Signal


class Ledger:
    def __init__(self) -> None:
        self.log: AllocationLog | None = None  # without one, the marks are the only events
        self.blocks: list[Block] = []
        self.marks: list[Mark] = []
        self.node_runs: list[tuple[int, int]] = []
        self.highest = Counter[str]()  # on each device, before the first mark
        self.failed_at = 0
        self.dropped: dict[Address, int] = {}  # the sizes of the blocks that were in use when another thread took over
        self._time = 0
        self._live: dict[Address, Block] = {}
        self._in_use = Counter[str]()
        self._unplaced: deque[Mark] = deque()
        self._current: Mark | None = None

    def mark(self, mark: Mark) -> None:
        self.marks.append(mark)
        if self.log:
            self._unplaced.append(mark)
            self.log.mark()
        else:
            mark.time = self._time = self._time + TICK

    def read(self) -> None:
        for event in self.log.read() if self.log else ():
            self._time += TICK
            if isinstance(event, Allocation):
                self._allocate(event)
            elif isinstance(event, NodeEvent):
                self.node_runs.append((event.node, self._time))
            elif event is Signal.FAILURE:
                self.failed_at = self._time
            elif self._unplaced:  # or else the program had a block of that very size
                self._current = self._unplaced.popleft()
                self._current.time = self._time
        if self._unplaced:
            raise RuntimeError("the allocator's log has lost some events")

    def forget_past(self) -> None:
        self.read()
        self.blocks = [block for block in self.blocks if block.freed == NEVER]
        self.marks, self.node_runs, self._current = [], [], None

    def start_over(self, log: AllocationLog | None) -> None:
        """Forget the blocks too, since the thread that made them may free them unseen. A census finds those in use."""
        if log is self.log:
            self.read()
        elif log:
            log.read()
        self.dropped = {address: block.nbytes for address, block in self._live.items()}
        self.log, self.blocks, self._live, self._in_use = log, [], {}, Counter()
        self._unplaced.clear()
        self.forget_past()

    def _allocate(self, event: Allocation) -> None:
        device = event.address[0]
        if block := self._live.pop(event.address, None):  # also one that another thread has freed unseen
            block.freed = self._time
            self._in_use[device] -= block.nbytes
        if event.nbytes > 0 and (self._current is None or self._current.phase):
            self.blocks.append(block := Block(event.address, event.nbytes, self._time))
            self._live[event.address] = block
            self._in_use[device] += block.nbytes
            if self._current is None:
                self.highest[device] = max(self.highest[device], self._in_use[device])

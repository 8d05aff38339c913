"""The watched process's side of the conversation with the analyst."""

from dataclasses import replace
from typing import Any

from unleak import findings, frameworks
from unleak.watcher import channel, survey
from unleak.watcher.camera import Camera
from unleak.watcher.channel import Line, Status
from unleak.watcher.copies import describe_failure
from unleak.watcher.loops import Loop
from unleak.watcher.meters import Meters


class Uplink:
    def __init__(self, descriptor: int, meters: Meters, sibling: bool) -> None:
        self.status = Status()
        self.expects_growth = False  # the latest snapshot found some
        self.is_told_to_stop = False
        self._line = Line(descriptor)
        self.camera = Camera(self._line, meters, self.limit, sibling)

    def listen(self) -> None:
        for word in (bytes([byte]) for byte in self._line.receive()):
            if word == channel.STOP:
                self.is_told_to_stop = True
            else:
                self.camera.discard_oldest()
                self.expects_growth = word == channel.JUDGED_GROWING

    def update(self, **changes: Any) -> None:
        self.status = replace(self.status, **changes)
        try:
            self._line.send(self.status)
        except OSError as error:
            if frameworks.AUTHORS.program_frames(error):
                raise

    def limit(self, text: str) -> None:
        if text not in self.status.limits:
            self.update(limits=(*self.status.limits, text))

    def saw(self, loop: Loop, is_idle: bool) -> None:
        longest, seen = self.status.longest_loop, findings.Loop(loop.state().location, loop.iterations)
        is_update = longest is None or (longest.location == seen.location and longest.steps <= seen.steps)
        if is_update or (not is_idle, seen.steps) > (not self.status.is_idle, longest.steps if longest else 0):
            self.update(longest_loop=seen, is_idle=is_idle)

    def failed(self, error: BaseException) -> None:
        self.status = replace(self.status, has_failed=True)
        self.limit(f"unleak stopped watching after an error of its own: {describe_failure(error)}")

    def ended_by(self, error: BaseException) -> None:
        """The frames of its traceback still hold what they held when memory ran out."""
        try:
            self.update(largest_holders=survey.holders_at_exhaustion(error))
        except Exception as failure:
            self.limit(f"The largest holders could not be listed: {describe_failure(failure)}")

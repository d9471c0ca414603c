"""A kernel compiled for one architecture, and run on whichever GPU its tensors are on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.errors import DeviceError
from tilewright.runtime.arguments import given_tensors
from tilewright.runtime.drivers.gpu import Gpu
from tilewright.runtime.drivers.libraries import place_of
from tilewright.runtime.drivers.places import current_gpu, gpu_at
from tilewright.runtime.drivers.replay import Replays
from tilewright.runtime.drivers.submission import Submission
from tilewright.runtime.gpu import GpuExecutable
from tilewright.runtime.storage.parts import Parts
from tilewright.targets.gpu.plan import Architecture


class DriverExecutable(GpuExecutable):
    """`launch` only replays. A call unlike all earlier ones is checked and run by `recover`."""

    def __init__(self, parts: Parts, vendor: str, architecture: Architecture) -> None:
        super().__init__(parts, f"{vendor}:{architecture.name}", architecture, self._submission)
        self._vendor, self._replays = vendor, Replays(parts.signature)
        self._latest: Gpu | None = None

    def home(self) -> Gpu:
        return self._latest or current_gpu(self._vendor)

    def _submission(self, args: Sequence[object]) -> Submission:
        tensors = given_tensors(self.signature, args)
        places = (place for place in map(place_of, tensors) if place and place.vendor == self._vendor)
        gpu = gpu_at(place) if (place := next(places, None)) else current_gpu(self._vendor)
        if not gpu.runs(self.architecture):
            problem = f"{self.signature.function.name} is compiled for {self.architecture.name}, which {gpu} cannot run"
            raise DeviceError(problem, f'Use target="{self._vendor}", which compiles for the GPU of each call.')
        return Submission(gpu, self.architecture, tensors)

    def recover(self, status: int, args: Sequence[object]) -> Any:
        submission = self._submission(args)
        try:
            result = self._run_on(submission, args)
        finally:
            submission.finish()
        self.launch, self._latest = self._replays.learn(args, submission) or self.launch, submission.gpu
        return result

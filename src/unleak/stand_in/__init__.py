"""A stand-in for the CUDA driver, on which a framework's CUDA build runs without a GPU. See docs/gpu.md."""

import os
import subprocess
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

FORKED_CALL = "FORKED CHILD CALLED"  # in the log

_SOURCES = Path(__file__).with_name("driver")
_LIBRARY, _NVML = "libcuda.so.1", "libnvidia-ml.so.1"
_LOG_BYTES = 64 << 20  # a sparse file
_LENGTH_BYTES = 8  # at the start of the log


def build(folder: Path) -> None:
    """Compile one library under the driver's name. Preloaded, it also replaces the runtime, cuBLAS and NCCL."""
    options = ["-O1", "-Wall", "-shared", "-fPIC", f"-Wl,-soname,{_LIBRARY}"]
    subprocess.run(["cc", *options, "-o", folder / _LIBRARY, *sorted(_SOURCES.glob("*.c"))], check=True)
    (folder / _NVML).symlink_to(_LIBRARY)


def loading_from(folder: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """The variables to add to `environment`, for a program to use the stand-in that was built in `folder`."""
    ours = {"LD_PRELOAD": folder / _LIBRARY, "LD_LIBRARY_PATH": folder}
    return {name: os.pathsep.join(filter(None, (str(path), environment.get(name)))) for name, path in ours.items()}


class CallLog:
    """The calls that forked children have made, and with `STAND_IN_TRACE=1` every call."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.variables = {"STAND_IN_LOG": str(path)}
        with path.open("wb") as file:
            file.truncate(_LOG_BYTES)

    def lines(self) -> Counter[str]:
        with self._path.open("rb") as file:
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            return Counter(file.read(length).rstrip(b"\0").decode().splitlines())

"""What is known of launchers, pools and servers, and what the environment tells of this process and its peers."""

import os
import sys

from unleak.heap.passive import attributes

# They start the program or hand work to it. They are no part of it, so its steps are their calls and not their loops.
DISPATCHERS = frozenset(
    [
        "aiohttp",
        "anyio",
        "billiard",
        "celery",
        "coverage",
        "debugpy",
        "fastapi",
        "flask",
        "gunicorn",
        "hypercorn",
        "joblib",
        "loky",
        "pluggy",
        "ray",
        "starlette",
        "tornado",
        "uvicorn",
        "werkzeug",
    ]
)
# Each may be what `-m` or a console script starts, without being the program.
RUNNERS = DISPATCHERS | {"accelerate", "deepspeed", "pytest", "_pytest"}
# A thread whose innermost frame is in one of these is waiting for other threads, processes or requests.
WAITING_MODULES = frozenset(["threading", "selectors", "asyncio.runners", "socket"])
PROCESS_START = "multiprocessing.process", "_bootstrap"  # a forked worker never returns to the frames below this one
BATCH_START = "torch.utils.data._utils.fetch", "fetch"  # it keeps what its calls return until the batch is whole

LOCAL_RANK = "LOCAL_RANK"
# Those of torchrun, DeepSpeed and accelerate; Open MPI; MPICH and Intel MPI; and srun.
_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_LOCAL_SIZES = (
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)
_RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_RESTARTS = ("TORCHELASTIC_MAX_RESTARTS",)


def ranks() -> int:
    return _largest(_SIZES) or 1


def local_ranks() -> int:
    """Those on this machine."""
    return _largest(_LOCAL_SIZES) or 1


def restarts_failed_job() -> bool:
    return _largest(_RESTARTS) > 0


def process_name() -> str:
    """As the user would call this process. The others of its kind differ only in a number."""
    rank = next((f"rank {os.environ[name]}" for name in _RANKS if os.environ.get(name, "").isdecimal()), "")
    worker = attributes(sys.modules.get("torch.utils.data._utils.worker")).get("_worker_info")
    child = attributes(attributes(sys.modules.get("multiprocessing.process")).get("_current_process"))
    own = ""
    if worker is not None:
        own = f"DataLoader worker {worker.id}"
    elif child.get("_parent_pid") and type(child.get("_name")) is str:
        own = child["_name"]
    script = next((argument for argument in sys.argv[:1] if type(argument) is str), "")
    script = os.path.basename(script.removesuffix(f"{os.sep}__main__.py"))
    return ", ".join(filter(None, (rank if ranks() > 1 else "", own))) or ("python" if script[:1] in "-" else script)


def _largest(variables: tuple[str, ...]) -> int:
    """Slurm writes `4(x2),3` for the tasks of three machines."""
    counts = (count.partition("(")[0] for name in variables for count in os.environ.get(name, "").split(","))
    return max((int(count) for count in counts if count.isdecimal()), default=0)

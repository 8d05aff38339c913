"""How to empty the containers that libraries keep. To teach unleak another, add a row."""

from dataclasses import dataclass

from unleak.edits import Action, Edit


@dataclass(frozen=True)
class Cure:
    """The advice for growth in one of an `owner`'s `attributes`, or anywhere inside it if none are listed."""

    owner: str  # a class with its module, or a base of that class
    attributes: tuple[str, ...]
    fix: str  # `{}` stands for the owner, as the program writes it
    edit: Edit | None = None  # its subject is the owner, unless it has one


CURE_MODULES = {"plt": "matplotlib.pyplot"}  # that the edits below may have to import, by their usual aliases
_RESET = "Call `{}.reset()` after you read the metric, for example at the end of each epoch."

CURES = (
    Cure("torchmetrics.metric.Metric", (), _RESET, Edit(Action.AT_END, "{}.reset()")),
    Cure(
        "matplotlib._pylab_helpers.Gcf",
        ("figs",),
        "pyplot keeps every figure until it is closed. Call `plt.close()` when you are done with each figure.",
        Edit(Action.AT_END, "plt.close()"),
    ),
    Cure(
        "logging.Logger",
        ("handlers",),
        "Add the handler once, or pass it to the logger's `removeHandler()` when you are done with it.",
        Edit(Action.UNDO, "removeHandler", "addHandler"),
    ),
    Cure(
        "logging.Filterer",
        ("filters",),
        "Add the filter once, or pass it to `removeFilter()` when you are done with it.",
        Edit(Action.UNDO, "removeFilter", "addFilter"),
    ),
    Cure(
        "accelerate.accelerator.Accelerator",
        ("_models", "_optimizers", "_schedulers", "_dataloaders"),
        "Accelerate keeps everything that you pass to `prepare`. Call `{}.free_memory()` after each model.",
        Edit(Action.AT_END, "{}.free_memory()"),
    ),
    Cure(
        "torch.optim.optimizer.Optimizer",
        ("state",),
        "An optimizer keeps its state for every parameter that it has ever had. When you replace a parameter, call "
        "`{0}.state.pop(old)`, or make a new optimizer.",
    ),
    Cure(
        "unittest.mock.NonCallableMock",
        (),
        "A mock keeps the arguments of every call. Call `{}.reset_mock()` regularly, or use a plain function.",
        Edit(Action.AT_END, "{}.reset_mock()"),
    ),
    Cure(
        "asyncio.base_events.BaseEventLoop",
        ("_scheduled",),
        "The event loop keeps every task that is waiting for a timer. Await each task, or `.cancel()` it.",
    ),
)

# The advice for threads that never end, by a function on their stack.
THREAD_CURES = {
    "threading.Timer.run": "Call the timer's `cancel()` when it is no longer needed.",
    "concurrent.futures.thread._worker": "Call the executor's `shutdown()`, or reuse one executor.",
}

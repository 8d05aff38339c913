"""The `%%unleak` cell magic."""

import ast
from pathlib import Path
from typing import Any

from unleak import accepted
from unleak.agent.loop_agent import LoopAgent
from unleak.api.results import ShownReport
from unleak.api.starting import start
from unleak.protocol import Settings


def load_ipython_extension(shell: Any) -> None:
    def unleak(line: str, cell: str) -> object:
        """Run the cell as usual, find its loop, and report what leaks in it."""
        from IPython.core.error import UsageError

        if line.strip():
            raise UsageError("%%unleak takes no arguments")
        return _run(shell, cell)

    shell.register_magic_function(unleak, "cell")


def _run(shell: Any, cell: str) -> object:
    """Run the cell, and return the value of its last expression so that IPython displays it as usual."""
    from IPython.display import display

    source = "\n" + shell.transform_cell(cell)  # so that line numbers count the magic's own line
    file = shell.compile.cache(source, shell.execution_count)
    tree = shell.transform_ast(ast.parse(source, file))
    has_value = bool(tree.body) and isinstance(tree.body[-1], ast.Expr)
    last = ast.Expression(tree.body.pop().value if has_value else ast.Constant(None, lineno=1, col_offset=0))
    body, value = shell.compile(tree, file, "exec"), shell.compile(last, file, "eval")

    def run_cell() -> object:
        exec(body, shell.user_global_ns, shell.user_ns)
        return eval(value, shell.user_global_ns, shell.user_ns)

    fingerprints = accepted.fingerprints(Path.cwd())
    started = start(lambda descriptor: LoopAgent(Settings(descriptor), sibling=False), fingerprints, announces=False)
    if isinstance(started, ShownReport):
        display(started)
        return run_cell()
    failure = None
    try:
        started.agent.start()
        return run_cell()
    except BaseException as error:
        failure = error
        raise
    finally:
        report = started.finish(failure)
        del failure
        display(report)

"""The code that `torch.compile` has recompiled because a guard failed."""

import re
import sys
from dataclasses import dataclass
from types import CodeType

from unleak.findings import Advice, Finding, Kind, Link, Location
from unleak.heap import passive
from unleak.heap.roots import Anchor, Root
from unleak.heap.shape import Edge, Opaque, Role

_VERSION_BYTES = 20_000  # a lower bound. The rest of its size comes from the measured growth


@dataclass
class Recompiled:
    code: CodeType
    reasons: list[str]  # the guards that have failed, oldest first
    versions: int
    limit: int | None


class RecompiledShape(Opaque):
    role = Role.CONTAINER

    def length(self, obj: Recompiled) -> int:
        return obj.versions

    def size(self, obj: Recompiled) -> int:
        return _VERSION_BYTES * obj.versions

    def capacity(self, obj: Recompiled) -> int | None:
        return obj.limit

    def diagnose(self, obj: Recompiled) -> Finding:
        code, guard = obj.code, re.sub(r"^\d+/\d+: ", "", obj.reasons[-1]).partition("  #")[0].partition("\n")[0]
        paths = re.findall(r"(?<![\w.])(\w+)((?:\.\w+)*)", guard)
        changed = next((name + rest for name, rest in paths if name in code.co_varnames + code.co_freevars), None)
        cause = f"for each new `{changed}`" if changed else "at every step"
        advice = Advice(
            f"recompiles `{code.co_name}` {cause}, and `torch.compile` keeps every version. "
            f"The guard that fails is `{guard.strip()}`.",
            "Mark the size that varies with `torch._dynamo.mark_dynamic`, or pad to a few fixed sizes."
            if "size mismatch" in guard
            else "Pass the value that changes as a tensor, or keep it out of the compiled function.",
        )
        chain = Link(code.co_name, "compiled function"), Link("<compiled>", "versions")
        blame = Location(code.co_filename, code.co_firstlineno)
        return Finding.of(Kind.RECOMPILATION, advice, blame, chain=chain, library="torch")


def recompiled_roots() -> list[Root]:
    failures = passive.attributes(sys.modules.get("torch._dynamo.utils")).get("guard_failures")
    if not failures:
        return []
    dynamo = sys.modules["torch._dynamo"]
    edges: list[Edge] = []
    for code, reasons in list(failures.items()):
        versions = len(dynamo.eval_frame._debug_get_cache_entry_list(code))
        found = Recompiled(
            code, [reason for reason in reasons if type(reason) is str], versions, dynamo.config.recompile_limit
        )
        if found.reasons:
            edges.append((f"compiled at {code.co_filename}:{code.co_firstlineno}", found))
    return [Root(Anchor.GLOBAL, "torch.compile", edges, "torch", emptied_by="torch._dynamo.reset")]

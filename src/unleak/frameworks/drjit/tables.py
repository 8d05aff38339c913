"""Dr.Jit's tables of JIT variables and AD nodes, as objects that the walk can follow.

They are parsed from the text that `dr.whos` and `dr.graphviz` print, which evaluates nothing.
"""

import itertools
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

_VARIABLE = re.compile(
    r"^ +(\d+) +(LLVM|CUDA|Metal) +([a-z]+)(\d*) +(const\.|mapped mem\.|device \d+|[A-Za-z][\w-]*)? +(\d+) +(\d+)\b",
    re.M,
)
_NODE = re.compile(r'^ +(\d+) \[label="\{(.*?)\|\{Type: [^|]*\|Size: (\d+)', re.M)
_EDGE = re.compile(r"^ +(\d+) -> (\d+)(.*)", re.M)
_SMALLEST_BLOCK = 64


@dataclass(eq=False, slots=True)
class Stored:
    """An evaluated variable."""

    index: int
    device: str
    size: int
    nbytes: int
    is_mapped: bool  # the memory is another framework's


@dataclass(eq=False, slots=True)
class Pending:
    """A variable that is still an expression."""

    size: int
    operands: list["Stored | Pending"] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Recorded:
    """A node of the AD graph."""

    name: str
    size: int
    inputs: list["Recorded"] = field(default_factory=list)
    weights: list[Stored | Pending] = field(default_factory=list)
    operations: list[object] = field(default_factory=list)


class Tables:
    def __init__(self, drjit: Any, custom_operations: list[object]) -> None:
        self.variables: dict[int, Stored | Pending] = {}
        self.nodes: dict[int, Recorded] = {}
        outside_references = self._read_variables(drjit)
        custom_nodes = self._read_nodes(drjit)
        self._share_weights([self.variables[index] for index, count in outside_references.items() if count > 0])
        # No table links a node to its CustomOp. They come and go together, so any pairing gives the right growth.
        for operation, node in zip(custom_operations, itertools.cycle(custom_nodes)):
            node.operations.append(operation)

    def _read_variables(self, drjit: Any) -> Counter[int]:
        references: Counter[int] = Counter()
        for index, backend, kind, bits, status, count, size in _VARIABLE.findall(drjit.whos(as_string=True)):
            if status == "const." and kind != "ptr":  # a pointer holds the array that a gather reads
                continue
            references[int(index)] = int(count)
            if status in ("", "const."):
                self.variables[int(index)] = Pending(int(size))
                continue
            nbytes, is_mapped = int(size) * int(bits or 8) // 8, status == "mapped mem."
            if not is_mapped:  # the allocator hands out powers of two
                nbytes = max(1 << (nbytes - 1).bit_length(), _SMALLEST_BLOCK)
            device = "cpu" if backend == "LLVM" else f"{backend.lower()}:{status.partition('device ')[2] or 0}"
            self.variables[int(index)] = Stored(int(index), device, int(size), nbytes, is_mapped)
        for operand, result, _ in _EDGE.findall(drjit.graphviz(as_string=True)):
            source, target = self.variables.get(int(result)), self.variables.get(int(operand))
            if isinstance(source, Pending) and target is not None:
                source.operands.append(target)
                references[int(operand)] -= 1
        return references

    def _read_nodes(self, drjit: Any) -> list[Recorded]:
        text = drjit.graphviz_ad(as_string=True)
        for index, label, size in _NODE.findall(text):
            self.nodes[int(index)] = Recorded(label.removeprefix("Label: ").strip('\\"()'), int(size))
        custom: dict[str, Recorded] = {}
        for result, operand, style in _EDGE.findall(text):
            self.nodes[int(result)].inputs.append(self.nodes[int(operand)])
            if "color=red" in style:
                custom[result] = self.nodes[int(result)]
        return list(custom.values())

    def _share_weights(self, held: list[Stored | Pending]) -> None:
        """No table lists the weights of AD edges, but each is held from outside and has its node's size.

        Such variables are dealt out among the nodes of their size. The walk reaches graphs last, so a variable
        that a Python array holds has been claimed by then.
        """
        nodes: dict[int, list[Recorded]] = defaultdict(list)
        for node in self.nodes.values():
            if node.inputs:
                nodes[node.size].append(node)
        turns = {size: itertools.cycle(found) for size, found in nodes.items()}
        for variable in held:
            if variable.size in turns:
                next(turns[variable.size]).weights.append(variable)

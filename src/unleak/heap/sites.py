"""The tree of reference paths that a walk builds. A site is one path, with all the objects at its end."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, final

from unleak.heap.roots import Root
from unleak.heap.shape import ITEM, KEY, Role


@final
@dataclass(eq=False, slots=True)
class Site:
    """All the objects at one path. Indices, keys and runs of graph nodes are folded, so a path can grow."""

    parent: "Site | None"
    label: str
    name: str
    role: Role
    key: int  # the same for the same path in every snapshot of a process
    objects: list[object] = field(default_factory=list)
    overhead: int = 0  # bytes of the objects themselves, without their buffers
    buffers: dict[str, int] = field(default_factory=dict)  # bytes by device
    shown: int = 0  # bytes of its arrays' own elements, which for a view are fewer than it keeps alive
    length: int = 0  # the items of its containers, or the number of its graphs
    scale: float = 1.0  # where only a sample was walked: how many objects each of these stands for
    item_scale: float = 1.0  # and the same for the items of each
    children: dict[tuple[str, str], "Site"] = field(default_factory=dict)

    def lineage(self) -> Iterator["Site"]:
        site: Site | None = self
        while site is not None:
            yield site
            site = site.parent

    @property
    def root(self) -> Root:
        root = list(self.lineage())[-1].objects[0]
        assert isinstance(root, Root)
        return root


class Reference(NamedTuple):
    """One reference on the way to an object."""

    source: object
    label: str
    target: object


class Skipped(NamedTuple):
    """The first items of one container, which the walk has passed over."""

    site: int
    container: object
    items: int
    static: int  # of those, the ones that it had at the first snapshot. A sample stands for the others


def site_at(sites: dict[int, Site], parent: Site | None, label: str, name: str, role: Role) -> Site:
    """The site of the objects of class `name` that `parent` refers to by `label`. A new one is added to `sites`."""
    if parent is not None and (known := parent.children.get((label, name))):
        return known
    key = hash((parent.key if parent else 0, label, name))
    site = sites.get(key) or (parent and _repetition(parent, label, name))
    if site is None:
        site = sites[key] = Site(parent, label, name, role, key)
        if parent is not None:
            site.scale = parent.scale * (parent.item_scale if label in (ITEM, KEY) else 1)
    if parent is not None:
        parent.children[label, name] = site
    return site


def _repetition(parent: Site, label: str, name: str) -> Site | None:
    """The earlier site that a path returns to when it repeats a reference, so that a linked list is one site."""
    alike = [site for site in parent.lineage() if site.label == label and site.name == name]
    return alike[0] if len(alike) >= 2 else None

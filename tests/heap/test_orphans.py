import collections

from unleak.frameworks import Readers
from unleak.heap.orphans import Orphans
from unleak.process.meters import Meters


class Job:
    def close(self):
        pass


def orphans_among(*seeds):
    elsewhere, *_ = Orphans(Readers().new_heap(), list(seeds)).roots()
    return [target for _, target in elsewhere.edges]


def test_unleaks_own_bound_methods_and_arguments_are_no_orphans():
    programs = [Job().close, (Job(), 1)]
    assert orphans_among(Meters().allocated, (Meters(), 1), *programs) == programs[::-1]


def test_unleaks_own_containers_are_no_orphans_at_any_depth():
    meters, row, programs = Meters(), (1, []), (2, [])
    meters.table = {"rows": [collections.deque([row])]}
    assert orphans_among(meters, row, programs) == [programs]

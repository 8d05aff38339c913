from unleak.frameworks import Readers
from unleak.heap.orphans import Orphans
from unleak.process.meters import Meters


class Job:
    def close(self):
        pass


def test_unleaks_own_bound_methods_are_no_orphans():
    ours, programs = Meters().allocated, Job().close
    elsewhere, *_ = Orphans(Readers().new_heap(), [ours, programs]).roots()
    assert [target for _, target in elsewhere.edges] == [programs]

"""Compares the walk with all that is alive. Each holder keeps one object, which nothing else refers to."""

import json

PROGRAM = """
import asyncio, atexit, codecs, collections, contextvars, functools, gc, itertools, json, logging, operator, os
import signal, sys, threading, weakref
import numpy as np
from unleak.frameworks import Readers
from unleak.heap.roots import Anchor
from unleak.heap.young import Marker
from unleak.snapshot.contents import Snapshot
from unleak.snapshot.main import roots

class Kept:
    def __init__(self, name):
        self.name = name
    def __call__(self, *_):
        pass

def suspended(kept):
    yield

def blocked(kept):
    started.release()
    threading.Event().wait()

def in_other_thread():
    local.value = Kept("another thread's local")
    variable.set(Kept("another thread's context"))
    blocked(Kept("blocked thread"))

async def waiting(kept):
    await asyncio.sleep(1000)

local, variable, started = threading.local(), contextvars.ContextVar("variable"), threading.Semaphore(0)
loop = asyncio.new_event_loop()
os.register_at_fork(before=int)
sys.addaudithook(Kept("older audit hook"))
gc.collect()
gc.disable()
marker = Marker()

if sys.version_info >= (3, 14) or "alone" in sys.argv:
    atexit.register(Kept("exit handler"), Kept("its argument"), keyword=Kept("its keyword"))
if "alone" not in sys.argv:
    threading.Thread(target=in_other_thread, daemon=True).start()
    started.acquire()
weakref.finalize(Kept, Kept("finalizer"))
local.value = Kept("thread-local")
variable.set(Kept("context variable"))
generator = suspended(Kept("generator"))
next(generator)
loop.create_task(waiting(Kept("task")))
loop.run_until_complete(asyncio.sleep(0))
signal.signal(signal.SIGUSR1, Kept("signal handler"))
logging.getLogger("a.b").addFilter(Kept("logging filter"))
os.register_at_fork(before=Kept("fork hook"))
codecs.register(Kept("codec search"))
gc.callbacks.append(Kept("collector callback"))
partial = functools.partial(print, Kept("partial"))
getter = operator.itemgetter(Kept("itemgetter"))
cycle = itertools.cycle(Kept("cycle") for _ in range(1))
ahead, behind = itertools.tee(Kept("tee") for _ in range(1))
next(cycle), next(ahead)
table = np.array([(1, Kept("object field"))], dtype=[("number", int), ("object", object)])
defaults = collections.defaultdict(Kept("default factory"))

def look():
    readers = Readers()
    snapshot = Snapshot(readers, marker.younger(alone=False), roots(None, ()))
    found = {}
    for kept in [obj for obj in gc.get_objects() if type(obj) is Kept and snapshot.is_young(obj)]:
        top = snapshot.heap.route(kept)[0]
        is_named = top.source.anchor in (Anchor.GLOBAL, Anchor.LOCAL) or type(top.target) is contextvars.Context
        found[kept.name] = is_named or snapshot.from_library(kept) is not None
    print(json.dumps(found), flush=True)
    os._exit(0)
look()
"""


def holders_found(workspace, *arguments):
    outcome = workspace.python(workspace.write(PROGRAM), *arguments)
    assert outcome.status == 0, outcome.stderr
    return json.loads(outcome.stdout)


def test_everything_that_is_alive_has_a_chain_from_a_root(workspace):
    found = holders_found(workspace, "alone") | holders_found(workspace)
    assert len(found) == 22
    assert [name for name, has_chain in found.items() if not has_chain] == []

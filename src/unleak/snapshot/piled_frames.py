"""Explains stack frames that accumulate: in threads that never end, or in a recursion that never returns."""

import threading
from dataclasses import replace
from types import CodeType, FrameType

from unleak.findings import Finding, Link
from unleak.frameworks.cures import THREAD_CURES
from unleak.heap import frames, passive
from unleak.heap.authors import Author, package_name
from unleak.heap.roots import Root
from unleak.heap.sites import Site
from unleak.journal import source
from unleak.kinds import Kind
from unleak.protocol import Draft
from unleak.snapshot import advice
from unleak.snapshot.blame import Blamer
from unleak.snapshot.chains import Chains
from unleak.snapshot.samples import Sample


def explain_frames(site: Site, sample: Sample, blamer: Blamer) -> Draft:
    """`site` has a root for each running call of one function, and `sample` leads from one of them to its data."""
    heap, root = sample.heap, sample.root
    assert root.frame and root.innermost
    threads = {id(other.innermost) for other in site.objects if isinstance(other, Root)}
    links, _ = Chains(heap, blamer.made_at).from_root(sample.route, sample.kept)
    if 2 * len(threads) <= len(site.objects) and len(threads) < 3:
        outermost = site.root.frame or root.frame  # it is paused at the recursive call
        call = source.locate(outermost.f_code.co_filename, outermost.f_lineno)
        chain = (Link("<stack>", f"frame of {root.name}()"), *links)
        finding = Finding.of(Kind.STORED_EXCEPTION, advice.endless_recursion(root.name), call, chain=chain)
        return Draft(finding, 0, "frame")
    stack = list(frames.stack(root.innermost))
    own = next((frame for frame in stack if heap.authors.of_frame(frame) is Author.USER), None)
    work = [frame for frame in stack if package_name(frame.f_globals) != "threading"]
    waits_in = (stack[max(stack.index(own) - 1, 0)] if own else work[0] if work else stack[0]).f_code.co_qualname
    library = package_name(work[-1].f_globals) if work and not own else None
    blame = blamer.for_call(_starts_thread, _thread_and_its_work(stack))
    place = own and source.locate(own.f_code.co_filename, own.f_lineno)
    words = advice.stranded_thread(waits_in, place.line if place and blame else None, library)
    functions = (f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}" for frame in stack)
    words = words._replace(fix=next(filter(None, map(THREAD_CURES.get, functions)), words.fix))
    finding = Finding.of(Kind.STRANDED_THREAD, words, blame.location if blame else place, library=library)
    return Draft(replace(finding, chain=(Link("<threads>", "running thread"), *links[:11])), 0, "thread")


def _starts_thread(code: CodeType) -> bool:
    return code.co_qualname == "Thread.start" and code.co_filename == threading.__file__


def _thread_and_its_work(stack: list[FrameType]) -> list[object]:
    thread = dict(frames.variables(stack[-1])).get("self")
    return [found for found in (passive.attributes(thread).get("_target"), thread) if found is not None]

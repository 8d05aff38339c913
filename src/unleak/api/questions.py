"""`why`, `held` and `top`: questions about memory as it is right now, for a prompt or a notebook."""

from unleak.agent import questions
from unleak.api.results import Listing
from unleak.findings import Holder, SavedArray
from unleak.frameworks import Readers
from unleak.heap import passive
from unleak.heap.roots import Anchor, Root
from unleak.heap.shape import Role
from unleak.heap.walk import is_followed
from unleak.report import listings
from unleak.snapshot.holders import largest_holders, orphans_chain, programs_chains
from unleak.snapshot.saved_arrays import saved_arrays

_MOST_CHAINS = 6


def why(obj: object) -> Listing[Holder]:
    """List the chains of references that keep `obj` alive, including those that run through an autograd graph.

    To learn why an object survives `del`, keep a `weakref.ref` to it and call `unleak.why(reference())`. The result
    prints itself, and holds no reference to your objects.
    """
    if obj is None:
        raise TypeError("unleak.why was given None. If that came from a weak reference, its object is already freed.")
    if not is_followed(obj):
        raise TypeError("unleak.why does not track numbers or short strings. Pass the object that contains it.")
    address = id(obj)  # a closure that captured `obj` would itself keep it alive
    found = questions.ask(lambda snapshot: programs_chains(snapshot.heap, passive.at(address), _MOST_CHAINS))
    found = found or questions.ask(lambda snapshot: orphans_chain(snapshot, passive.at(address)), with_garbage=True)
    return Listing.of(found, listings.chains)


def held(tensor: object) -> Listing[SavedArray]:
    """List the tensors that the autograd graph of `tensor` has saved for backward, with their operations and sizes."""
    questions.refuse_unsupported()
    shape = Readers().shape(type(tensor))
    if shape is None or shape.role is not Role.ARRAY:
        raise TypeError(f"unleak.held takes a tensor, not {passive.class_name(type(tensor))}.")
    subject = Root(Anchor.LOCAL, "held", [("tensor", tensor)])
    return Listing.of(questions.ask(lambda snapshot: saved_arrays(snapshot.heap, tensor), [subject]), listings.saved)


def top(count: int = 10) -> Listing[Holder]:
    """List the `count` variables and containers that keep the most memory alive, those with GPU memory first."""
    if count < 1:
        raise ValueError(f"count must be 1 or more, not {count}")
    found = questions.ask(lambda snapshot: largest_holders(snapshot, count), with_garbage=True)
    return Listing.of(found, listings.largest)

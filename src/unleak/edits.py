"""A change to the program that may cure a finding. The advice offers it, and `unleak fix` writes and tries it."""

import re
from dataclasses import dataclass
from enum import StrEnum


class Action(StrEnum):
    """In `code`, `{}` stands for the subject. Modules go by their usual names, and are imported if need be."""

    WRAP = "wrap"  # the subject on the blamed line, or else the value that it stores
    CONVERT = "convert"  # the same, but its type changes, which only a run to the end can vouch for
    CAPTURE = "capture"  # give the function on that line the subject, wrapped, as a default argument
    UNDER = "under"  # put the loop or the function under this context manager
    DECORATE = "decorate"  # the function that has the subject as its decorator
    BEFORE = "before"  # add this statement at the start of the blamed line's loop
    AFTER = "after"  # the blamed line
    AT_END = "at-end"  # of its loop or function, or else of the step
    AT_STEP_END = "at-step-end"
    UNDO = "undo"  # at such an end, call this method with the first argument of the blamed line's call to the subject
    RELEASE = "release"  # there, run this on what the blamed line's call returns, named like the subject
    CLEAR = "clear"  # there, run this on each object whose attribute of the subject's name is read
    RENEW = "renew"  # make the context manager in the subject anew for each use
    OUT_OF_PLACE = "out-of-place"  # write `x += y` as `x = x + y`
    REDECORATE = "redecorate"  # replace the blamed decorator
    RENAME = "rename"  # the subject is a qualified name, and so is its replacement
    ADD_KEYWORD = "add-keyword"  # to the blamed line's call to the subject
    DROP_KEYWORD = "drop-keyword"  # those that match, from the decorators of the function that is the subject

    # These go exactly at their statement, since `unleak peak` has promised what they save there.
    PRECEDE = "precede"
    FOLLOW = "follow"
    REMOVE = "remove"
    ENCLOSE = "enclose"  # in this context manager, with those that follow it up to another statement
    OMIT = "omit"  # the keyword that is the subject


@dataclass(frozen=True)
class Replacement:
    """One expression of the program, and the code that is to take its place."""

    file: str
    extent: tuple[int, int, int, int]  # the line and column of its start and of its end, as `ast` gives them
    code: str


@dataclass(frozen=True)
class Edit:
    action: Action
    code: str = ""
    subject: str = ""
    parts: tuple[Replacement, ...] = ()  # to be wrapped all at once, in place of the subject
    together: tuple["Edit", ...] = ()  # more statements that BEFORE or AT_END adds, each with its own subject


def mentions(code: str, subject: str) -> bool:
    """As a whole, and not as part of a longer name or as an attribute of something else."""
    return re.search(rf"(?<![\w.]){re.escape(subject)}(?!\w)", code) is not None

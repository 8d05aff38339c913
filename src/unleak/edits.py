"""A source change that may fix a finding. The advice proposes it, and `unleak fix` writes and tests it."""

import re
from dataclasses import dataclass
from enum import StrEnum


class Action(StrEnum):
    """In `code`, `{}` stands for the subject. Modules go by their usual names, and are imported if need be."""

    WRAP = "wrap"  # apply `code` to the subject on the blamed line, or else to the value that it stores
    CONVERT = "convert"  # like WRAP, but the type changes, so only a complete run can verify it
    CAPTURE = "capture"  # give the function on that line the subject, wrapped, as a default argument
    UNDER = "under"  # put the loop or the function under this context manager
    DECORATE = "decorate"  # add `code` as a decorator of the function that the subject decorates
    BEFORE = "before"  # add this statement at the start of the blamed line's loop
    AFTER = "after"  # add it after the blamed line
    AT_END = "at-end"  # add it at the end of that line's loop or function, or else of the step
    AT_STEP_END = "at-step-end"
    UNDO = "undo"  # at that end, call this method with the first argument of the blamed line's call to the subject
    RELEASE = "release"  # at that end, run `code` on the result of the blamed call, named like the subject
    CLEAR = "clear"  # at that end, run `code` on each object whose attribute of the subject's name is read
    RENEW = "renew"  # make the context manager in the subject anew for each use
    OUT_OF_PLACE = "out-of-place"  # write `x += y` as `x = x + y`
    REDECORATE = "redecorate"  # replace the blamed decorator
    RENAME = "rename"  # the subject is a qualified name, and so is its replacement
    ADD_KEYWORD = "add-keyword"  # to the blamed line's call to the subject
    DROP_KEYWORD = "drop-keyword"  # remove matching keywords from the decorators of the subject, a function

    # These are made exactly at their statement, because `unleak peak` has computed the saving for that place.
    PRECEDE = "precede"
    FOLLOW = "follow"
    REMOVE = "remove"
    ENCLOSE = "enclose"  # put the statement, or a run of statements, under this context manager
    OMIT = "omit"  # remove the keyword argument that is the subject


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
    """Whether `code` uses `subject` itself, and not a longer name or another object's attribute."""
    return re.search(rf"(?<![\w.]){re.escape(subject)}(?!\w)", code) is not None

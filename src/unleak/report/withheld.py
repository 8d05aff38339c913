"""Describes the file changes and connections that isolation kept a job from making."""

import os
from collections import defaultdict
from collections.abc import Sequence

from unleak.findings import FileChange, Withheld
from unleak.sizes import size
from unleak.snapshot.spelling import listed

_VERBS = {"changed": "overwritten", "removed": "removed", "created": "created"}  # the gravest first
_MOST_NAMED = 4  # for each verb, and of addresses


def remarks(withheld: Withheld | None, has_failed: bool) -> list[str]:
    if withheld is None:
        return []
    return [remark for remark in (_files(withheld), _network(withheld, has_failed), *withheld.notes) if remark]


def _files(withheld: Withheld) -> str:
    groups = {verb: [file for file in withheld.files if file.change == change] for change, verb in _VERBS.items()}
    deeds = [f"{verb} {_named(files)}" for verb, files in groups.items() if files]
    deeds += [f"changed {withheld.unlisted_files:,} more files"] * bool(withheld.unlisted_files)
    return f"The job was isolated, so no file changed. It would have {'; '.join(deeds)}." if deeds else ""


def _named(files: Sequence[FileChange]) -> str:
    """List the files, or if there are many, the few folders that contain them. The working folder comes first."""
    paths = sorted(((_short(file.path), file) for file in files), key=lambda pair: os.path.isabs(pair[0]))
    groups = {path: [file] for path, file in paths}
    for depth in range(max(path.count(os.sep) for path in groups), -1, -1):
        if len(groups) <= _MOST_NAMED:
            break
        groups = defaultdict(list)
        for path, file in paths:
            folders = os.path.dirname(path).split(os.sep)[: max(depth, 1 + 2 * os.path.isabs(path))]
            groups[os.sep.join(folders) or (os.curdir if len(files) > 2 * _MOST_NAMED else path)].append(file)
    names = [_group(folder, members) for folder, members in groups.items()]
    rest = sum(len(members) for members in list(groups.values())[_MOST_NAMED:])
    return listed(names[:_MOST_NAMED] + [f"{rest:,} more"] * bool(rest))


def _group(folder: str, files: Sequence[FileChange]) -> str:
    total = sum(file.bytes for file in files)
    name = f"{len(files):,} files in {folder}{os.sep}" if files[1:] else _short(files[0].path)
    return f"{name} ({size(total)})" if total else name


def _short(path: str) -> str:
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def _network(withheld: Withheld, has_failed: bool) -> str:
    if withheld.refused:
        advice = " If it needs the network, add --allow-network." * has_failed
        return f"The job could not reach {listed(withheld.refused[:_MOST_NAMED])}.{advice}"
    if has_failed and not withheld.has_network:
        return "The job had no network. If that made it fail, as when a model is not cached, add --allow-network."
    return ""

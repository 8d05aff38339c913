"""Runs unleak as most users must, and tells whether their files are as they were."""

import os
import stat
import sys
from pathlib import Path

from conftest import UNLEAK

PROGRAMS = Path(__file__).parents[1] / "session" / "programs"
NOBODY = 65534
# It may still read everything, since this Python may lie in root's home.
_AS_NOBODY = f"""setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups --securebits +no_setuid_fixup
    --inh-caps +dac_read_search --ambient-caps +dac_read_search""".split()


def refusing(calls):
    return [sys.executable, "-I", str(PROGRAMS / "refusing.py"), calls]


class User:
    """A confined one is not root, and is in a container that refuses namespaces."""

    def __init__(self, workspace, is_confined):
        self.workspace, self.folder, self.is_confined = workspace, workspace.folder, is_confined
        self.becomes_nobody = is_confined and os.geteuid() == 0
        workspace.environment["PATH"] = os.pathsep.join((os.path.dirname(sys.executable), os.environ["PATH"]))
        workspace.environment |= {"USER": "nobody"} if self.becomes_nobody else {}

    def start(self, *command, **options):
        if self.becomes_nobody:
            self.own(self.folder)
        prefix = _AS_NOBODY * self.becomes_nobody + refusing("unshare,mount,setns,clone,clone3") * self.is_confined
        return self.workspace.start(*prefix, *command, **options)

    def call(self, *command):
        return self.workspace.finish(self.start(*command))

    def unleak(self, *arguments):
        return self.call(*UNLEAK, *arguments)

    def isolated(self, *arguments):
        """Whatever the job does, every file is as it was afterwards."""
        self.own(self.folder)
        before = contents(self.folder)
        outcome = self.unleak(*arguments)
        assert contents(self.folder) == before, outcome.stderr
        return outcome

    def own(self, folder):
        for path in (folder, *folder.rglob("*")) if self.becomes_nobody else ():
            if path.lstat().st_uid == 0 and not path.name.startswith("roots"):
                os.lchown(path, NOBODY, NOBODY)


def contents(folder):
    """All that can be known of the files below it. A change that was undone would show in their times."""
    found = {}
    for path in folder.rglob("*"):
        status = path.lstat()
        content = path.read_bytes() if stat.S_ISREG(status.st_mode) and status.st_size < 1 << 24 else None
        found[path] = status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns, content
    return found


def said(outcome):
    return " ".join(outcome.stderr.split())

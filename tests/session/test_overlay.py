"""An isolated job sees what it would see on the real files, and those stay as they were."""

import errno
import os
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from conftest import UNLEAK
from support.packages import needs
from support.users import PROGRAMS, User, contents, refusing, said

from unleak.session.isolation import syscalls

SEEDS = 60


def plant(folder, choose, root, depth=0):
    folder.mkdir(parents=True)
    for name in "abc":
        kind = choose.choice(("folder", "folder", "file", "link", "nothing"))
        if kind == "folder" and depth < 3:
            plant(folder / name, choose, root, depth + 1)
        elif kind == "file":
            (folder / name).write_text(name * choose.randrange(9))
        elif kind == "link":
            (folder / name).symlink_to(choose.choice(("", f"{root}/")) + choose.choice(("a", "b", "c", "a/b")))


def test_random_calls_give_what_they_give_on_real_files(user):
    folders = {side: [user.folder / side / str(seed) for seed in range(SEEDS)] for side in ("real", "isolated")}
    for folder in (*folders["real"], *folders["isolated"]):
        plant(folder, random.Random(folder.name), folder)
    program = [sys.executable, "-I", str(PROGRAMS / "shuffle_files.py")]
    real = user.call(*program, *folders["real"])
    isolated = user.isolated("peak", "--", *program, *folders["isolated"])
    assert real.status == 0, real.stderr
    assert len(re.findall(r"^\d+ rename .*: None$", real.stdout, re.MULTILINE)) > SEEDS / 2
    for expected, found in zip(real.stdout.splitlines(), isolated.stdout.splitlines(), strict=False):
        assert found == expected
    assert isolated.stdout == real.stdout and "It would have" in said(isolated), isolated.stderr


SCRIPT = r"""
set -e
mkdir -p out/run && cd out/run && pwd -P && /bin/pwd && readlink /proc/self/cwd && cd ../..
cp -a data copied && echo more >> data/1 && cat data/1 copied/1 && mv data/deep moved && ls data moved
tar czf all.tgz data moved && rm -r data moved && tar xzf all.tgz && find data moved -type f | sort
ln data/2 linked && cat linked && sed -i s/2/two/ data/2 && cat data/2 && chmod -R go-rwx . && stat -c %a data/3
ln -s /bin/sh shell && printf '#!%s/shell -e\necho "$0 $1"\n' "$PWD" > new.sh && chmod +x new.sh && ./new.sh runs
echo 'int main() { return 7; }' > seven.c && g++ seven.c -o seven && { ./seven || echo $?; }
git init -q . && git add data && git -c user.name=a -c user.email=a@b commit -qm one && git status --short | sort
mkfifo pipe && { echo piped > pipe & cat pipe; wait; } && cat <(echo substituted)
for i in $(seq 1500); do : > many/new-$i; done && rm many/old-1?? && ls many | wc -l && rm -r many && ls
"""


@needs("g++", "git")
def test_everyday_commands_behave_as_on_real_files(user):
    printed = []
    for side in ("real", "isolated"):
        for name in (*"123", "deep/a/b/c/d/e/f/g", *(f"../many/old-{number}" for number in range(1500))):
            user.workspace.write(name, f"{side}/data/{name}")
        command = "bash", "-c", f"cd {side} && exec 2>&1; {SCRIPT}"
        user.workspace.environment["HOME"] = str(user.folder / side)
        outcome = user.call(*command) if side == "real" else user.isolated("peak", "--", *command)
        assert outcome.status == 0, outcome.stdout + outcome.stderr
        printed.append(outcome.stdout.replace(f"/{side}", "").splitlines())
    assert printed[0] == printed[1] and {"./new.sh runs", "7", "piped", "2900"} <= set(printed[0])


def test_libraries_see_their_own_writes(user):
    source = """
    import importlib, mmap, os, sqlite3, tempfile, numpy as np
    if not os.path.exists("table.db"):
        sqlite3.connect("table.db").executescript("pragma journal_mode=wal; create table t(x); insert into t values (1)")
        np.zeros(4).tofile("array.bin")
        raise SystemExit
    with sqlite3.connect("table.db") as table:
        table.execute("insert into t values (2)")
    np.memmap("array.bin", dtype=float)[0] = 5
    with tempfile.TemporaryFile(dir=".") as unnamed:
        unnamed.write(b"x")
    os.setxattr("array.bin", "user.note", b"seen")
    with open("generated.py", "w") as module:
        module.write("VALUE = 3")
    import generated
    print(sqlite3.connect("table.db").execute("select sum(x) from t").fetchone(), np.fromfile("array.bin")[0])
    print(generated.VALUE, os.getxattr("array.bin", "user.note"))
    """
    user.call(sys.executable, user.workspace.write(source))
    os.utime(user.folder, (0, 0))
    outcome = user.isolated("peak", "program.py")
    assert outcome.stdout == "(3,) 5.0\n3 b'seen'\n", outcome.stderr


def test_a_process_that_was_already_waiting_sees_the_first_change(user):
    source = """
    import os, threading
    reader, writer = os.pipe()
    def look():
        os.read(reader, 1)
        os.write(1, b"%d" % all([os.path.exists("new") and not os.path.exists("old") for _ in range(500)]))
    if not (child := os.fork()):
        look(), os._exit(0)
    (thread := threading.Thread(target=look)).start()
    os.rename("old", "new")
    os.write(writer, b"go")
    thread.join(), os.waitpid(child, 0)
    """
    user.workspace.write("", "old")
    assert user.isolated("peak", "--", sys.executable, "-I", user.workspace.write(source)).stdout == "11"


def test_an_absolute_path_and_another_mount_are_isolated_too(user, tmp_path_factory):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        folders = Path(name), tmp_path_factory.mktemp("elsewhere")
        for folder in folders:
            (folder / "kept").write_text("old"), (folder / "gone").touch(), user.own(folder)
        before = list(map(contents, folders))
        script = 'for f; do echo new > "$f/kept"; rm "$f/gone"; touch "$f/made"; cat "$f/kept"; ls "$f"; done'
        outcome = user.isolated("peak", "--", "sh", "-c", script, "-", *folders)
        assert outcome.stdout == "new\nkept\nmade\n" * 2 and list(map(contents, folders)) == before
        assert all(f"{folder}/gone" in "".join(outcome.stderr.split()) for folder in folders), outcome.stderr


def test_a_large_file_is_not_copied_to_be_read_or_moved_and_its_holes_stay_holes(user):
    with open(user.folder / "data.bin", "wb") as file:
        file.write(b"head"), file.seek(1 << 40), file.write(b"tail")
    source = """
    import os
    os.mkdir("done"), os.rename("data.bin", "done/data.bin"), os.link("done/data.bin", "again.bin")
    print(os.stat("done/data.bin").st_ino, os.stat("again.bin").st_ino, open("again.bin", "rb").read(4))
    with open("done/data.bin", "r+b") as file:
        print(file.seek(-4, 2), file.read(), os.fstat(file.fileno()).st_blocks < 1000)
    """
    outcome, inode = user.isolated("peak", user.workspace.write(source)), (user.folder / "data.bin").stat().st_ino
    assert outcome.stdout == f"{inode} {inode} b'head'\n{1 << 40} b'tail' True\n", outcome.stderr


OWN_FILES = {
    "open('locked/new', 'w')": errno.EACCES,
    "os.remove('locked/file')": errno.EACCES,
    "open('read-only', 'a')": errno.EACCES,
}
ROOTS_FILES = {
    "os.mkdir('roots/new')": errno.EACCES,
    "os.chmod('roots/roots-shared', 0o600)": errno.EPERM,
    "open('roots/roots-shared', 'a').write('x')": 1,
}
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make files that belong to another user")


@pytest.mark.parametrize("attempts", [OWN_FILES, pytest.param(ROOTS_FILES, marks=needs_root)], ids=["own", "root's"])
def test_the_job_may_do_only_what_the_user_may(workspace, attempts):
    user = User(workspace, is_confined=True)
    for name in ("locked/file", "read-only", "roots/roots-shared"):
        workspace.write("", name)
    for name, mode in (("locked", 0o555), ("read-only", 0o444), ("roots", 0o755), ("roots/roots-shared", 0o666)):
        (user.folder / name).chmod(mode)
    source = """
    import os, sys
    for attempt in sys.argv[1:]:
        try:
            print(eval(attempt))
        except OSError as error:
            print(error.errno)
    """
    outcome = user.isolated("peak", workspace.write(source), *attempts)
    assert list(map(int, outcome.stdout.split())) == list(attempts.values())


def test_the_tracer_alone_is_enough_on_a_kernel_without_landlock(workspace):
    workspace.write("old", "model.txt")
    script = "exec 3< model.txt; echo new > /proc/self/fd/3; ln -s model.txt link; echo more >> link; cat model.txt"
    before = contents(workspace.folder)
    outcome = workspace.finish(workspace.start(*refusing("landlock"), *UNLEAK, "peak", "--", "sh", "-c", script))
    assert outcome.stdout == "new\nmore\n" and contents(workspace.folder) == before


def test_landlock_alone_refuses_a_write(workspace):
    source = """
    import ctypes, os
    from unleak.session.isolation import landlock
    print(ctypes.CDLL(None).syscall(444, 0, 0, 1))  # Landlock's version
    os.mkdir("scratch"), ctypes.CDLL(None).prctl(38, 1, 0, 0, 0)
    landlock.restrict([b"scratch"])
    open("scratch/file", "w"), open("program.py", "w")
    """
    outcome = workspace.python(workspace.write(source))
    assert ("Permission denied: 'program.py'" in outcome.stderr) == (int(outcome.stdout) >= 2), outcome.stderr


def test_the_jobs_output_reaches_a_log_by_any_name(workspace):
    with open(workspace.folder / "log", "a") as log:
        process = workspace.start(*UNLEAK, "peak", "--", "sh", "-c", "echo one; echo two >> /dev/stdout", stdout=log)
        assert workspace.finish(process).status == 0
    assert (workspace.folder / "log").read_text() == "one\ntwo\n"


@needs("g++")
@pytest.mark.parametrize(("column", "header"), [(0, "asm/unistd.h"), (1, "asm-generic/unistd.h")])
def test_the_numbers_of_the_calls_are_the_kernels(column, header):
    wanted = "-D__ARCH_WANT_NEW_STAT", "-D__ARCH_WANT_RENAMEAT"
    column = column or int(os.uname().machine == "aarch64")
    known = syscalls.numbers(syscalls.TABLE, column)
    source = f"#include <{header}>\n" + "".join(f"{name} __NR_{name}\n" for name in syscalls.numbers(syscalls.TABLE, 0))
    printed = subprocess.check_output(["g++", "-E", "-P", *wanted, "-xc++", "-"], input=source, text=True)
    kernels = {name: int(number) for name, number in re.findall(r"^(\w+) (\d+)$", printed, re.MULTILINE)}
    assert kernels | {"fchmodat2": 452} == known  # which older headers lack

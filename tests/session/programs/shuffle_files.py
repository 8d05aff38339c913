"""`shuffle_files.py FOLDER...` makes random calls on the files in each folder, and prints the result of every one.

A folder's name is its seed. No path leads out of it.
"""

import errno
import os
import random
import stat
import sys

NAMES = "abc"
CALLS = 150


def described(status):
    return stat.filemode(status.st_mode), status.st_size * stat.S_ISREG(status.st_mode)


def write(path, flags, text, folder):
    descriptor = os.open(path, flags, 0o644, dir_fd=folder)
    try:
        return os.write(descriptor, text)
    finally:
        os.close(descriptor)


def through_descriptor(path, action):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return action(descriptor)
    finally:
        os.close(descriptor)


def listed(path):
    return sorted((entry.name, entry.is_dir(follow_symlinks=False), entry.is_symlink()) for entry in os.scandir(path))


def one_call(choose, root):
    def some_path():
        parts = [choose.choice(NAMES) for _ in range(choose.choice((1, 1, 2, 2, 3)))]
        path = "/".join(parts)
        path = choose.choice([path] * 12 + [f"{path}/", f"{path}/.", f"{choose.choice(NAMES)}/a/../{path}"])
        return choose.choice((path, f"{root}/{path}"))

    path, other, text = some_path(), some_path(), b"x" * choose.randrange(1, 9)
    # A link leads below a name of its own folder, or two below the root, so that `..` stays inside.
    target = choose.choice(("", f"{root}/")) + "/".join(choose.choices(NAMES, k=choose.choice((1, 2))))
    folder = choose.choice((None, os.open(".", os.O_RDONLY)))
    flags = choose.choice((os.O_WRONLY, os.O_RDWR)) | choose.choice((0, os.O_CREAT, os.O_CREAT, os.O_CREAT | os.O_EXCL))
    flags |= choose.choice((0, os.O_TRUNC, os.O_APPEND)) | choose.choice((0, 0, 0, os.O_NOFOLLOW))
    mode = choose.choice((0o700, 0o755, 0o750))
    calls = {
        "write": lambda: write(path, flags, text, folder),
        "write again": lambda: write(path, flags, text, folder),
        "read": lambda: through_descriptor(path, lambda opened: os.read(opened, 100)),
        "mkdir": lambda: os.mkdir(path, dir_fd=folder),
        "mkdir again": lambda: os.mkdir(path),
        "rmdir": lambda: os.rmdir(path, dir_fd=folder),
        "unlink": lambda: os.unlink(path, dir_fd=folder),
        "rename": lambda: os.rename(path, other, src_dir_fd=folder),
        "rename again": lambda: os.rename(path, other),
        "symlink": lambda: os.symlink(target, path, dir_fd=folder),
        "readlink": lambda: os.readlink(path, dir_fd=folder).removeprefix(root),
        "list": lambda: listed(path),
        "stat": lambda: described(os.stat(path, dir_fd=folder)),
        "lstat": lambda: described(os.lstat(path)),
        "chmod": lambda: os.chmod(path, mode, dir_fd=folder),
        "fchmod": lambda: through_descriptor(path, lambda opened: os.fchmod(opened, mode)),
        "truncate": lambda: os.truncate(path, len(text)),
        "utime": lambda: (os.utime(path, (mode, mode)), os.stat(path).st_mtime),
        "futimens": lambda: (through_descriptor(path, lambda opened: os.utime(opened, (5, 5))), os.stat(path).st_mtime),
        "chdir": lambda: (os.chdir(path), os.getcwd().removeprefix(root), listed(".")),
    }
    name = choose.choice(list(calls))
    try:
        result = calls[name]()
    except OSError as error:
        result = errno.errorcode[error.errno]
        if name.startswith("rename") and result in ("ENOTEMPTY", "EINVAL"):
            result = "ENOTDIR"  # where both apply, kernels differ in which they give
    # Mostly it goes back. Otherwise the folder that it is in may be moved under it.
    if choose.random() < 0.7 or not is_alive():
        os.chdir(root)
    return f"{name} {path.removeprefix(root)} {other.removeprefix(root)} {flags}: {result}"


def is_alive():
    try:
        return bool(os.getcwd())
    except FileNotFoundError:
        return False


def show(folder, root):
    for name, is_folder, is_link in listed(folder):
        path = f"{folder}/{name}"
        content = os.readlink(path).removeprefix(root) if is_link else None
        if not (is_folder or is_link):
            content = through_descriptor(path, lambda opened: os.read(opened, 1000))
        print(path.removeprefix(root), described(os.lstat(path)), content)
        if is_folder:
            show(path, root)


for given in sys.argv[1:]:
    os.chdir(given)
    chooser = random.Random(os.path.basename(given))
    for _ in range(CALLS):
        print(os.path.basename(given), one_call(chooser, given))
        os.closerange(3, 10)
    show(given, given)

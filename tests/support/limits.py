"""Builds the files by which Linux tells a process of its memory limits."""

from pathlib import Path

GB = 10**9
GROUP = Path("jobs/job 7/step")
UNLIMITED = 9223372036854771712


def container(root, version, limits, anonymous, shared=0, cache=0, mounted=""):
    """`limits` are by group. The process is in GROUP, and only the groups from `mounted` down can be seen."""
    point = "sys/fs/cgroup/memory" if version == 1 else "sys/fs/cgroup"
    top = "/" + mounted.replace(" ", "\\040")
    system = "cgroup cgroup rw,memory" if version == 1 else "cgroup2 cgroup2 rw"
    files = {
        "proc/meminfo": "MemTotal:       120000000 kB\nMemAvailable:   100000000 kB\n",
        "proc/self/cgroup": f"5:cpu,cpuacct:/other\n4:memory:/{GROUP}\n0::/\n" if version == 1 else f"0::/{GROUP}\n",
        "proc/self/mountinfo": f"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n30 1 0:26 {top} /{point} rw shared:4 - {system}\n",
    }
    limits = {Path(group): limit for group, limit in limits.items()}
    for group in (group for group in (GROUP, *GROUP.parents) if group.is_relative_to(mounted)):
        folder, usage = Path(point) / group.relative_to(mounted), anonymous + shared + cache
        if version == 1:
            tightest = min(limits.get(above, UNLIMITED) for above in (group, *group.parents))
            counters = f"cache {shared + cache}\nhierarchical_memory_limit {tightest}\ntotal_inactive_file {cache}\n"
            own = {"limit_in_bytes": limits.get(group, UNLIMITED), "usage_in_bytes": usage, "stat": counters}
        else:
            counters = f"anon {anonymous}\nfile {shared + cache}\nshmem {shared}\ninactive_file {cache}\n"
            own = {"max": limits.get(group, "max"), "current": usage, "stat": counters}
        files |= {folder / f"memory.{name}": text for name, text in own.items()}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}".rstrip("\n") + "\n")

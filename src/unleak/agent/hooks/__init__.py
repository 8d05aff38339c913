"""How a thread's calls and lines reach unleak: by `sys.monitoring` where Python has it, or else by `sys.settrace`."""

import sys
import threading

from unleak.agent.hooks.remote import RemoteHook

if sys.version_info >= (3, 12):
    from unleak.agent.hooks.monitoring import MonitoringHook as ThreadHook
else:
    from unleak.agent.hooks.settrace import SettraceHook as ThreadHook

on_new_threads, on_running_threads = ThreadHook.on_new_threads, ThreadHook.on_running_threads
remove_all, release = ThreadHook.remove_all, ThreadHook.release
_local = threading.local()


class _HookOwner:
    """Dies with its thread's local data, which is before the thread's state is freed."""

    def __init__(self) -> None:
        self.hook: RemoteHook = ThreadHook()

    def __del__(self) -> None:
        self.hook.end()


def of_this_thread() -> RemoteHook:
    owner: _HookOwner = vars(_local).get("owner") or vars(_local).setdefault("owner", _HookOwner())
    return owner.hook

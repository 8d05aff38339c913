"""Copies of a process whose other threads want the GIL."""

PROGRAM = """
    import sys, threading
    from unleak.process import copies
    def spin():
        while not is_over:
            pass
    def innermost_functions(frames):
        return sorted(frame.f_code.co_name for frame in frames.values())
    is_over, ballast = False, b"x" * 200_000_000  # so that a fork takes long enough for the other thread to ask
    sys.addaudithook(lambda event, arguments: None)
    sys.setswitchinterval(1e-5)
    threading.Thread(target=spin, daemon=True).start()
    found = [copies.compute(innermost_functions) for _ in range(10)]
    is_over = True
    print(found[-1])
"""


def test_an_audit_hook_hangs_no_copy_and_each_thread_is_seen(workspace):
    outcome = workspace.python(workspace.write(PROGRAM))
    assert (outcome.status, outcome.stdout) == (0, "['fork', 'spin']\n"), outcome.stderr

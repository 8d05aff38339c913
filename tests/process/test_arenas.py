"""A copy is of use even if another thread was inside malloc when it was made."""


def test_a_copy_does_not_hang_on_the_main_arena(workspace):
    source = """
    import ctypes, threading, time
    from unleak.process import copies
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    for block in [libc.malloc(200) for _ in range(4000)][::2]:
        libc.free(ctypes.c_void_p(block))
    def count_free_blocks():  # with the arena locked, in a loop that needs no GIL
        results = ctypes.create_string_buffer(64 * 100_000)
        while True:
            libc.qsort(results, 100_000, 64, libc.mallinfo)
    threading.Thread(target=count_free_blocks, daemon=True).start()
    print(sum(time.sleep(0.01) or copies.compute(lambda frames: len(bytes(50_000))) for _ in range(10)))
    """
    outcome = workspace.python(workspace.write(source))
    assert outcome.stdout == "500000\n", outcome.stderr


def test_a_signal_handlers_timeout_is_not_taken_for_an_unreadable_file(workspace):
    source = """
    import signal, sys
    from unleak.process import arenas
    def expire(*_):
        raise TimeoutError
    signal.signal(signal.SIGALRM, expire)
    sys.addaudithook(lambda event, arguments: event == "open" and signal.raise_signal(signal.SIGALRM))
    try:
        arenas.known_locks()
    except TimeoutError:
        print("timed out")
    """
    outcome = workspace.python(workspace.write(source))
    assert outcome.stdout == "timed out\n", outcome.stderr

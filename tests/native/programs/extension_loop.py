"""Calls extension.c and the C library. Usage: extension_loop.py [MODE...], where each mode adds a leak."""

import ctypes
import sys
import time

import extension

modes, kept = sys.argv[1:], []
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
for _ in range(600):
    extension.forward("buffer" in modes)
    extension.loss("object" in modes)
    extension.call(lambda: kept.append(bytes(300)) if "list" in modes else None)
    buffer = libc.malloc(300)
    if "ctypes" not in modes:
        libc.free(ctypes.c_void_p(buffer))
    time.sleep(1 / 500)

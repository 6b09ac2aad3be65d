"""Keep the guard's own memory small. It runs for months beside a server that wants all of it."""

import ctypes
import gc
import os
from importlib import import_module

M_ARENA_MAX = -8  # glibc's malloc.h
_WITH_C_EXTENSIONS = ("AIOHTTP", "FROZENLIST", "MULTIDICT", "PROPCACHE", "YARL")
_LEAN = {
    "SSL_CERT_FILE": os.devnull,
    "PYTHONTZPATH": "",  # pydantic imports zoneinfo, which would load Python's whole build configuration.
    **{f"{name}_NO_EXTENSIONS": "1" for name in _WITH_C_EXTENSIONS},
}


def begin_lean() -> None:
    """Call this before any thread is started, and before aiohttp is imported.

    The guard sends only a few small requests, so it is spared aiohttp's C extensions and two copies of the
    machine's certificates. The two clients that need those load their own.
    """
    _call_glibc("mallopt", M_ARENA_MAX, 1)  # Each short-lived thread would otherwise keep a heap of its own.
    usual = {name: os.environ[name] for name in _LEAN if name in os.environ}
    os.environ.update(_LEAN)
    import_module("aiohttp")
    import_module("zoneinfo")
    for name in _LEAN:
        del os.environ[name]
    os.environ.update(usual)


def keep_the_imports() -> None:
    """Call this once, after the imports, so that no later collection looks at them.

    That would hold every thread for some 50 ms, the one that writes the log among them.
    """
    gc.freeze()


def give_back() -> None:
    """Return what a start has freed to the kernel."""
    gc.collect()  # Python would keep the reference cycles of some ninety starts before it looked for them.
    _call_glibc("malloc_trim", 0)


def _call_glibc(name: str, *arguments: int) -> None:
    if function := getattr(ctypes.CDLL(None), name, None):
        function(*arguments)

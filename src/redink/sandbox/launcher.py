"""The script that starts an outside program: `python -S launcher.py ORDER`, with ORDER in JSON.

It confines a child, which becomes the program, and then waits for its socket to close. That happens however
redink ends, so neither the program nor its folder outlives it.
"""

import contextlib
import json
import os
import resource
import signal
import sys
import types
from typing import Any, NoReturn


def _skip_package_imports() -> None:
    """Their `__init__` files would take ten times as long to load as all the rest."""
    here = os.path.dirname(__file__)  # noqa: PTH120
    for name, folder in (("redink", f"{here}/.."), ("redink.sandbox", here)):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [folder]


def _confine(order: dict[str, Any], parent: int) -> None:
    from redink.sandbox import kernel, landlock, seccomp

    kernel.die_with(parent)
    kernel.forbid_new_privileges()
    rules = landlock.make_ruleset([], [os.devnull, order["folder"]], runnable=order["installed"])
    calls = seccomp.Filter(may_exec=True)
    kernel.set_capabilities(kernel.capabilities_to_keep())
    landlock.enforce(rules)
    calls.enforce()


def _become_program(order: dict[str, Any], parent: int) -> NoReturn:
    try:
        os.chdir(order["folder"])
        if order["confine"]:
            _confine(order, parent)
        for name, value in order["limits"].items():
            with contextlib.suppress(ValueError):  # the limit is lower already, or macOS has none
                resource.setrlimit(getattr(resource, name), (value, value))
        os.execv(order["command"][0], order["command"])
    except OSError as error:
        print(error, file=sys.stderr, flush=True)
    finally:
        os._exit(127)


def main(order: dict[str, Any]) -> None:
    _skip_package_imports()
    from redink.sandbox import scratch

    link, me = order["link"], os.getpid()
    os.set_inheritable(link, False)
    child = os.fork()
    if child == 0:
        _become_program(order, me)
    os.closerange(0, 2)  # so that the program's end shows as the end of its output
    with contextlib.suppress(OSError):
        os.write(link, str(child).encode())
        os.read(link, 1)
    os.kill(child, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    scratch.remove(order["folder"])
    os._exit(code if code >= 0 else 128 - code)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))

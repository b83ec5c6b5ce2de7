"""A warm interpreter that forks one host and its guests, confines each, watches them and ends them.

It never sees a job, so a guest inherits nothing worth reading. It is a worker's only unconfined part, and
takes one-letter requests with no arguments. Its children can start no process and cannot clear their
parent-death signal, so nothing outlives it; and it ends when the pool's process does.
"""

# Workers do without pathlib: every module they load makes each fork dearer.
# ruff: noqa: PTH102, PTH118

import gc
import marshal
import os
import resource
import select
import signal
import socket
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from redink.sandbox import kernel, landlock, scratch, seccomp
from redink.sandbox.channel import Channel, Closed
from redink.sandbox.host import Host, enter
from redink.sandbox.meter import Usage, read_usage
from redink.sandbox.settings import DISK_BYTES, MAX_OPEN_FILES, MB, Settings

_START, _USAGE, _INTERRUPT, _STOP = b"s", b"u", b"i", b"k"
_SYSTEM_LIBRARIES = [
    *("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/nix/store", "/etc/ld.so.cache"),
    *("/usr/share/zoneinfo", "/dev/urandom"),
]
_IDLE = 0.5  # seconds between checks that the pool's process is still there


class _Child(NamedTuple):
    pid: int
    link: socket.socket
    folder: str


class _Requests:
    """The host's side of the fork server: a `Launcher`."""

    def __init__(self, link: socket.socket) -> None:
        self._link = link

    def start(self) -> tuple[socket.socket, str]:
        self._link.send(_START)
        folder, descriptors, _, _ = socket.recv_fds(self._link, 4096, 1)
        if not descriptors:
            raise Closed
        return socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, descriptors[0]), os.fsdecode(folder)

    def usage(self) -> Usage:
        self._link.send(_USAGE)
        return Usage(*marshal.loads(self._link.recv(4096)))

    def interrupt(self) -> None:
        self._link.send(_INTERRUPT)

    def stop(self) -> None:
        self._link.send(_STOP)


class ForkServer:
    def __init__(
        self, settings: Settings, host: Callable[[bytes, Host], bytes], guest: Callable[[Channel], None]
    ) -> None:
        self._settings = settings
        self._host_function = host
        self._guest_function = guest
        self._pid = os.getpid()
        self._host: _Child | None = None
        self._guest: _Child | None = None
        self._spare: _Child | None = None  # forked and confined while the guest before it is at work
        self._folders = [os.path.join(settings.scratch, name) for name in "ab"]  # the two take turns

    def run(self, pool: socket.socket) -> None:
        try:
            self._prepare()
            self._serve(pool)
        except ConnectionError:
            pass  # the pool has gone
        finally:
            for child in (self._host, self._guest, self._spare):
                self._end(child)
            for folder in self._folders:
                kernel.unmount(folder)
            scratch.remove(self._settings.scratch)

    def _prepare(self) -> None:
        """Do once whatever children can inherit."""
        for folder in self._folders:
            os.mkdir(folder, 0o700)
        kernel.mount_private_disks(self._folders)
        kernel.forbid_new_privileges()
        readable = [*self._settings.libraries, *self._settings.shared_libraries, *_SYSTEM_LIBRARIES]
        self._host_rules = landlock.make_ruleset(readable, [os.devnull, *self._folders])
        self._guest_rules = {
            folder: landlock.make_ruleset(readable, [os.devnull, folder]) for folder in self._folders
        }
        self._filter = seccomp.Filter()
        self._capabilities = kernel.capabilities_to_keep()
        _limit(resource.RLIMIT_CORE, 1)  # 0 would still feed a core_pattern pipe
        _limit(resource.RLIMIT_FSIZE, DISK_BYTES)
        _limit(resource.RLIMIT_NOFILE, MAX_OPEN_FILES)
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        gc.freeze()  # or a child's first collection would copy every page

    def _serve(self, pool: socket.socket) -> None:
        while os.getppid() == self._settings.parent:
            ready, _, _ = select.select([pool, self._host.link] if self._host else [pool], [], [], _IDLE)
            if pool in ready:
                if not pool.recv(1):
                    return
                self._replace_host(pool)
            elif ready:
                self._answer_host()

    def _replace_host(self, pool: socket.socket) -> None:
        self._end_host()
        to_pool, from_pool = socket.socketpair()
        requests, inside = socket.socketpair(type=socket.SOCK_SEQPACKET)
        pid = os.fork()
        if pid == 0:
            self._be_host(from_pool, inside)
        self._host = _Child(pid, requests, "")
        with to_pool, from_pool, inside:
            socket.send_fds(pool, [pid.to_bytes(8)], [to_pool.fileno()])
        self._spare = self._spare or self._fork_guest(self._folders[0])

    def _end_host(self) -> None:
        self._end(self._host)
        self._end(self._guest)
        self._host = self._guest = None

    def _answer_host(self) -> None:
        assert self._host is not None
        link = self._host.link
        try:
            request = link.recv(1)
            if request == _START:
                self._hand_over(link)
            elif self._guest is None or not request:
                self._end_host()
            elif request == _USAGE:
                usage = read_usage(self._guest.pid, self._guest.folder)
                link.send(marshal.dumps(tuple(usage)), socket.MSG_DONTWAIT)
            else:
                os.kill(self._guest.pid, signal.SIGUSR1 if request == _INTERRUPT else signal.SIGKILL)
        except (ConnectionError, BlockingIOError):
            self._end_host()

    def _hand_over(self, link: socket.socket) -> None:
        guest = self._spare
        assert guest is not None
        socket.send_fds(link, [os.fsencode(guest.folder)], [guest.link.fileno()])
        guest.link.close()
        self._end(self._guest)
        self._guest, self._spare = guest, None
        self._spare = self._fork_guest(self._folders[guest.folder == self._folders[0]])

    def _fork_guest(self, folder: str) -> _Child:
        outside, inside = socket.socketpair()
        pid = os.fork()
        if pid == 0:
            self._be_guest(inside, folder)
        inside.close()
        return _Child(pid, outside, folder)

    def _end(self, child: _Child | None) -> None:
        if child is not None:
            os.kill(child.pid, signal.SIGKILL)
            os.waitpid(child.pid, 0)
            child.link.close()
            if child.folder:
                scratch.empty(child.folder)

    def _be_host(self, pool: socket.socket, requests: socket.socket) -> NoReturn:
        try:
            channel = Channel(pool)
            self._confine(channel, self._host_rules, self._settings.host_memory_mb, requests.fileno())
            Host(channel, _Requests(requests)).serve(self._host_function)
        finally:
            os._exit(0)

    def _be_guest(self, link: socket.socket, folder: str) -> NoReturn:
        try:
            channel = Channel(link)
            enter(folder)
            self._confine(channel, self._guest_rules[folder], self._settings.memory_mb)
            channel.send(b"")
            self._guest_function(channel)
        finally:
            os._exit(0)

    def _confine(self, channel: Channel, rules: int, memory_mb: int, *keep: int) -> None:
        try:
            kernel.die_with(self._pid)
            _limit(resource.RLIMIT_AS, memory_mb * MB)
            kernel.set_capabilities(self._capabilities)
            landlock.enforce(rules)
            os.dup2(1, 2)  # both now lead to /dev/null
            low = 3
            for descriptor in sorted((channel.link.fileno(), *keep, MAX_OPEN_FILES)):
                os.closerange(low, descriptor)
                low = descriptor + 1
            self._filter.enforce()
        except OSError as error:
            channel.send(str(error.strerror).encode())
            raise


def _limit(kind: int, value: int) -> None:
    hard = resource.getrlimit(kind)[1]
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(kind, (value, value))

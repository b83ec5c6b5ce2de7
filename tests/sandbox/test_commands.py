"""What a confined command cannot do. Every target is the test's own, and every runaway ends by itself."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest

import redink
from redink.config import SandboxConfig
from redink.sandbox.commands import Shell, find_toolchain


class Driver:
    def __init__(self, user, temporary="/tmp"):
        self.process = subprocess.Popen(
            [sys.executable, "-B", Path(__file__).with_name("command_driver.py"), user],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"REDINK_TEST_SECRET": "1", "TMPDIR": str(temporary)},
        )

    def send(self, command, *arguments, seconds=10):
        print(json.dumps([command, seconds, *arguments]), file=self.process.stdin, flush=True)

    def __call__(self, command, *arguments, **options):
        self.send(command, *arguments, **options)
        return SimpleNamespace(**json.loads(self.process.stdout.readline()))

    def python(self, code):
        """As a grandchild of the command."""
        return self('("$1" -S -c "$2"; exit); exit', sys.executable, f"import os, time\n{code}")


@pytest.fixture(scope="module", params=["as invoked", "user"])
def run(request):
    """Under root, these are root and an ordinary user."""
    driver = Driver(request.param)
    yield driver
    driver.process.communicate(timeout=60)


@pytest.fixture
def folder():
    """Open to everybody, so that only the sandbox stands in the way."""
    path = Path(tempfile.mkdtemp(dir="/tmp"))
    path.chmod(0o777)
    yield path
    shutil.rmtree(path)


def named(name):
    """The ids of the processes that run under this name."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [int(path.parent.name)] if path.read_bytes().startswith(name.encode()) else []
        except OSError:
            continue
    return found


def eventually(condition):
    deadline = time.monotonic() + 25
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def test_ordinary_shell_work_is_possible_in_a_folder_that_starts_empty(run):
    work = """set -e; ls -A; mkdir d; echo 'echo hi' > d/s; chmod +x d/s; ln -s d/s link; ./link | tr a-z A-Z
    touch -d @5 d/s; cp -a d e; stat -c %Y e/s; ln d/s hard; cat <(echo sub); mktemp > /dev/null
    for i in {1..8}; do sleep 30 & kill -KILL $!; wait $! || [ $? = 137 ]; done 2> /dev/null
    timeout 0.01 sleep 30 || echo $?"""
    for _ in range(2):
        done = run(work)
        assert (done.stdout.split(), done.stderr, done.code) == (["HI", "5", "sub", "124"], "", 0)


def test_a_program_can_be_spawned_as_make_does(run):
    assert (
        run.python("os.waitpid(os.posix_spawn('/bin/echo', ['echo', 'hi'], {}, resetids=True), 0)").stdout
        == "hi\n"
    )


def test_it_has_none_of_the_users_environment(run):
    assert "SECRET" not in run("env").stdout
    for name in ("environ", "cmdline", "mem"):
        assert "Permission denied" in run(f"cat /proc/{run.process.pid}/{name}").stderr
    assert run("echo x > /proc/$PPID/fd/1").code


def test_the_users_files_are_out_of_reach(run, folder):
    file = folder / "file"
    file.write_text("kept")
    file.chmod(0o777)
    if os.geteuid() == 0:
        os.chown(file, int(run("id -u").stdout), -1)
    before = file.stat()
    commands = ["cat $1", "ls ${1%/*}", ": >> $1", ": > ${1}2", "rm -f $1", "mv $1 here", "ln $1 here", "$1"]
    commands += ["chmod 0 $1", "touch -c -d @0 $1", "ln -s $1 l; chmod 0 l", "ln -s $1 l; cat l"]
    for command in commands:
        assert run(command, str(file)).code, command
    for code in ("os.truncate(p, 0)", "os.open(p, os.O_TRUNC)", "os.setxattr(p, 'user.x', b'1')"):
        assert "Errno" in run.python(f"p = {str(file)!r}; {code}").stderr
    run("chown 12345 $1", str(file))
    assert (list(folder.iterdir()), file.stat()) == ([file], before)
    assert "Permission denied" in run("cat $1", redink.__file__).stderr


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
@pytest.mark.parametrize("address", ["loopback", "file", "abstract"])
def test_there_is_no_network(run, folder, kind, address):
    family = socket.AF_INET if address == "loopback" else socket.AF_UNIX
    with socket.socket(family, kind) as listener:
        listener.bind(
            {"loopback": ("127.0.0.1", 0), "file": f"{folder}/s", "abstract": f"\0{folder}"}[address]
        )
        if kind == socket.SOCK_STREAM:
            listener.listen()
        for make in ("socket({}, {})", "socketpair({}, {})[0]"):
            code = f"import _socket; _socket.{make.format(int(family), int(kind))}"
            assert "Errno" in run.python(f"{code}.connect({listener.getsockname()!r})").stderr
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept() if kind == socket.SOCK_STREAM else listener.recv(1)


def test_other_processes_cannot_be_signalled_limited_or_joined(run):
    user = int(run("id -u").stdout)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, process_group=0, user=user) as bystander:
        pid = bystander.pid
        for target in (pid, -pid, "$PPID"):
            assert run(f"kill -KILL -- {target}").code == 1
        for code in (f"import resource; resource.prlimit({pid}, 7, (0, 0))", f"os.setpgid(0, {pid})"):
            assert "PermissionError" in run.python(code).stderr
        assert run("kill -KILL 0").code == -signal.SIGKILL
        bystander.communicate(b"")
    assert bystander.returncode == 0


@pytest.mark.parametrize(
    ("command", "limit"),
    [
        ("sleep 30", "time"),
        ("while ((SECONDS < 30)); do :; done", "time"),
        ("while ((SECONDS < 30)); do (for ((i = 0; i < 500; i++)); do :; done); done", "time"),
        ("head -c 100M /dev/zero", "output"),
        ("for i in {1..40}; do setsid sleep 20 & done; wait", "processes"),
        ("f() { if (($1)); then f $(($1 - 1)) | f $(($1 - 1)); else sleep 5; fi; }; f 5", "processes"),
        ("head -c 20M /dev/zero > a", "disk"),
        ("for i in {1..20}; do head -c 1M /dev/zero > ~/$i; done", "disk"),
        ("for i in 3 4 5; do exec {f}> a; rm a; head -c 5M /dev/zero >&$f; done; sleep 20", "disk"),
    ],
)
def test_hangs_and_hogs_are_stopped(run, command, limit):
    assert run(command, seconds=0.15 if limit == "time" else 10).limit == limit
    assert run("ls -A . ~").stdout.count("\n") == 3  # two headings and a gap


@pytest.mark.parametrize(
    ("code", "limit"),
    [
        ("os.fork(); os.fork(); kept = b'x' * (40 << 20)", "memory"),  # no one process has too much
        ("import mmap; kept = mmap.mmap(-1, 200 << 20)", "memory"),
        (
            "for _ in range(40):\n os.fork() or os._exit(0)\n time.sleep(0.005)",
            "processes",
        ),  # never waited for
        (
            "import _thread as t\nt.stack_size(1 << 16)\nfor _ in range(1100): t.start_new(time.sleep, (9,))",
            "processes",
        ),
    ],
)
def test_limits_hold_for_the_whole_tree(run, code, limit):
    assert run.python(f"{code}\ntime.sleep(5)").limit == limit


DETACHED = "(setsid bash -c 'trap \"\" TERM HUP; exec -a $0 sleep 60' $1 &)"


def test_nothing_outlives_the_command(run):
    name = uuid.uuid4().hex
    done = run(f"{DETACHED}; sleep 0.2", name)
    assert done.code == 0 and named(name) == []


@pytest.mark.parametrize("victim", ["redink", "supervisor", "both"])
def test_nothing_outlives_a_kill(folder, victim):
    driver, name = Driver("user", folder), uuid.uuid4().hex
    driver.send(f"{DETACHED}; sleep 60", name, seconds=60)
    assert eventually(lambda: named(name))
    status = Path(f"/proc/{named(name)[0]}/status").read_text()
    supervisor = int(status.partition("TracerPid:")[2].split()[0])
    assert supervisor > 0
    for pid in {"redink": [driver.process.pid], "supervisor": [supervisor]}.get(victim) or [
        supervisor,
        driver.process.pid,
    ]:
        os.kill(pid, signal.SIGKILL)
    driver.process.communicate(timeout=60)
    assert eventually(lambda: not named(name))
    assert victim == "both" or eventually(lambda: not list(folder.iterdir()))


def test_a_toolchain_in_the_home_folder_opens_nothing_around_it(tmp_path, monkeypatch):
    files = {
        ".nvm/versions/v1/bin/runtime": '#!/bin/sh\ncat "$(dirname "$0")/../lib/part" "$1"',
        ".nvm/versions/v1/lib/part": "installed",
        ".local/bin/tool": "#!/usr/bin/env runtime\n",
        "project/bin/check": "#!/bin/sh\necho checked",
    }
    closed = [".nvm/alias", ".local/bin/other", ".local/share/key", "project/lib/solutions", ".ssh/id"]
    for name, text in (files | dict.fromkeys(closed, "secret")).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    folders = [str(tmp_path / name) for name in (".nvm/versions/v1/bin", ".local/bin", "project/bin")]
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", os.pathsep.join([*folders, os.environ["PATH"]]))
    monkeypatch.chdir(tmp_path / "project")
    shell = Shell(SandboxConfig(), processes=16, disk_mb=8)
    try:
        shell.clear()
        arguments = ["/bin/bash", "-c", 'tool; check; cat "$@"', "bash", *(str(tmp_path / n) for n in closed)]
        done = shell.run(arguments, find_toolchain(["tool", "check"]), seconds=10)
    finally:
        shell.close()
    assert done.stdout == "installed#!/usr/bin/env runtime\nchecked\n"
    assert done.stderr.count("Permission denied") == len(closed)

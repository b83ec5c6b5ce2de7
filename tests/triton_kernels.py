"""Testing Triton kernels without a GPU: the interpreter runs them, and the compiler builds them.

conftest.py switches the interpreter on, before anything imports Triton. The interpreter holds bfloat16 as
integers. Casts and `tl.dot` are mended here; any other arithmetic must be done in float32.
"""

import importlib
import inspect
import os
import pickle
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter, jit

DEVICE = torch.device("cpu" if triton.knobs.runtime.interpret else "cuda")
CARDS = {80: 99, 90: 99}  # by compute capability, the KB of shared memory that a block has on smaller cards


def _widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _mend_bfloat16():
    builder = interpreter.InterpreterBuilder
    cast, dot = builder.cast_impl, builder.create_dot

    def cast_to_nearest(self, source, kind):
        if kind.scalar != tl.bfloat16:
            return cast(self, _widened(source), kind)
        rounded = torch.from_numpy(_widened(source).data.astype(np.float32)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    builder.cast_impl = cast_to_nearest
    builder.create_dot = lambda self, a, b, *rest: dot(self, _widened(a), _widened(b), *rest)


def _spare_needless_work():
    builder = interpreter.interpreter_builder
    # It would work out whether each integer overflows, and then drop the answer.
    builder.options = replace(builder.options, sanitize_overflow=False)

    # It would search the whole language for its built-ins at each call of a function.
    @cache
    def built_ins(owner):
        return [name for name, member in inspect.getmembers(owner) if tl.core.is_builtin(member)]

    def patch_built_ins(owner, *rest):
        for name in built_ins(owner):
            if tl.core.is_builtin(member := getattr(owner, name)):
                interpreter._patch_attr(owner, name, member, *rest)

    interpreter._patch_builtin = patch_built_ins


_mend_bfloat16()
_spare_needless_work()


class Pointer(NamedTuple):
    """What the compiler is told of a tensor."""

    dtype: torch.dtype
    misalignment: int


@contextmanager
def recorded_launches():
    """Gives a list that gains (module, kernel, arguments, options) at each launch."""
    launches = []
    kind = interpreter.InterpretedFunction if DEVICE.type == "cpu" else jit.JITFunction
    on_grid = kind.__getitem__

    def described(x):
        return Pointer(x.dtype, x.data_ptr() % 16) if isinstance(x, torch.Tensor) else x

    def recording(self, grid, *arguments, **options):
        named = {name: described(value) for name, value in options.items()}
        launches.append((self.fn.__module__, self.fn.__name__, [*map(described, arguments)], named))
        return on_grid(self, grid)(*arguments, **options)

    with mock.patch.object(kind, "__getitem__", lambda self, grid: partial(recording, self, grid)):
        yield launches


def compile_for_gpus(launches, cards=CARDS):
    """Builds what these launches would on each card. Returns how many variants each kernel needed.

    It takes a new process, since one that interprets cannot compile. So gather many launches for one call.
    """
    assert launches
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", "import triton_kernels; triton_kernels._compile_piped()"]
    piped = pickle.dumps((launches, cards))
    done = subprocess.run(command, input=piped, env=env, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()[-4000:]
    return pickle.loads(done.stdout)


def _compile_piped():
    def argument(x):
        if not isinstance(x, Pointer):
            return x
        return torch.empty(32, dtype=x.dtype)[x.misalignment // x.dtype.itemsize :]

    (launches, cards), variants = pickle.load(sys.stdin.buffer), {}
    for module, name, arguments, options in launches:
        kernel = getattr(importlib.import_module(module), name)
        named = {key: argument(value) for key, value in options.items()}
        for capability, kilobytes in cards.items():
            target = GPUTarget("cuda", capability, 32)
            backend = triton.compiler.make_backend(target)
            # As a launch does, so that integers and addresses are specialised in the same way.
            bind = jit.create_function_from_signature(kernel.signature, kernel.params, backend)
            bound, specialization, extra = bind(*map(argument, arguments), **named)
            seen, key = (
                variants.setdefault(name, {}).setdefault(capability, set()),
                repr((specialization, extra)),
            )
            if key not in seen:
                seen.add(key)
                parsed, *source = kernel._pack_args(backend, named, bound, specialization, extra)
                built = triton.compile(triton.compiler.ASTSource(kernel, *source), target, vars(parsed))
                assert built.asm["cubin"]
                assert built.metadata.shared <= 1024 * kilobytes, (
                    f"{name} takes {built.metadata.shared} bytes"
                )
    pickle.dump({name: len(own[min(cards)]) for name, own in variants.items()}, sys.stdout.buffer)

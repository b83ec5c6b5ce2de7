"""Choosing the device and the dtype that a model runs in."""

from pathlib import Path
from typing import Any

import torch

from redink.core.errors import InputError

# In a narrower model, a CPU spends its time outside the products, where bfloat16 saves nothing.
MIN_BFLOAT16_WIDTH = 512

_CPUINFO = Path("/proc/cpuinfo")


def choose_device(name: str) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        return torch.device(next(kind for kind, there in available.items() if there))
    kind, _, index = name.partition(":")
    if not available.get(kind) or (
        index and not (index.isdigit() and int(index) < torch.cuda.device_count())
    ):
        there = ", ".join(kind for kind, there in available.items() if there)
        raise InputError(f"There is no device '{name}' here. Set device= to auto or one of: {there}.")
    return torch.device(name)


def choose_dtype(name: str, device: torch.device, model_config: Any = None) -> torch.dtype:
    """On a CPU, `auto` is float32 unless the config of a model that suits bfloat16 is given."""
    if name == "auto":
        suits = device.type != "cpu" or (model_config is not None and _suits_bfloat16(model_config))
        return torch.bfloat16 if suits and has_fast_bfloat16(device) else torch.float32
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]


def _suits_bfloat16(config: Any) -> bool:
    """Weights that were saved in another type would be rounded, and with them a small fine-tuning."""
    width = getattr(config.get_text_config(), "hidden_size", 0)
    return config.dtype == torch.bfloat16 and width >= MIN_BFLOAT16_WIDTH


def has_fast_bfloat16(device: torch.device) -> bool:
    """From the hardware's features and not from a timing, so that every run on a machine chooses alike."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8  # `is_bf16_supported` asks the current card
    if device.type != "cpu" or torch.backends.cpu.get_cpu_capability() != "AVX512" or not _CPUINFO.exists():
        return False
    features = set(_CPUINFO.read_text().split())
    # Intel's processors run AVX-512's bfloat16 products no faster than float32's, and need AMX.
    return "amx_bf16" in features or {"AuthenticAMD", "avx512_bf16"} <= features


def is_tf32_on() -> bool:
    """CUDA's float32 products then keep 10 bits."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def rounds_coarsely(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether products keep far fewer bits than float32's, as they also do once a program turns TF32 on."""
    return dtype != torch.float32 or (device.type == "cuda" and is_tf32_on())


def total_memory(device: torch.device) -> int | None:
    """In bytes. None where the device shares the host's."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None

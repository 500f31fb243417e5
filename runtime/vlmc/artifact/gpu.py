"""NVIDIA's driver, and the cards that it finds."""

import ctypes
from functools import cache
from typing import NamedTuple

from vlmc.errors import VlmcError

_LEAST_DRIVER = 12_000  # CUDA 12.0
_NO_DEVICE = 100
_MAJOR, _MINOR = 75, 76  # attributes of a device


class Card(NamedTuple):
    number: int
    name: str
    capability: int  # such as 90 for sm_90

    def runs(self, architecture: str) -> bool:
        """A build for sm_80 is PTX, which later cards run too. One for sm_90 is machine code."""
        if architecture == "sm_80":
            return self.capability >= 80
        return architecture == f"sm_{self.capability}"


@cache
def _driver(releases_gil: bool = False) -> ctypes.CDLL:
    # Most calls are short. Releasing the GIL for each would let other threads stall a step.
    return (ctypes.CDLL if releases_gil else ctypes.PyDLL)("libcuda.so.1")


def call(function: str, *arguments: object, releases_gil: bool = False) -> None:
    """One function of the driver. Pointers and sizes must be given as 64-bit types."""
    if status := getattr(_driver(releases_gil), function)(*arguments):
        raise DriverError(function, status)


class DriverError(RuntimeError):
    def __init__(self, function: str, status: int) -> None:
        text = ctypes.c_char_p(b"unknown error")
        _driver().cuGetErrorString(status, ctypes.byref(text))
        super().__init__(f"{function}: {(text.value or b'unknown error').decode()}")
        self.status = status


def cards() -> list[Card]:
    """Never empty: it raises an error that says what is missing."""
    try:
        call("cuInit", 0)
    except OSError:
        raise VlmcError("this machine lacks NVIDIA's driver (libcuda.so.1)") from None
    except DriverError as error:
        if error.status == _NO_DEVICE:
            raise VlmcError("this machine lacks an NVIDIA GPU") from None
        raise VlmcError(f"this machine lacks a working NVIDIA driver ({error})") from None
    if (version := _integer("cuDriverGetVersion")) < _LEAST_DRIVER:
        raise VlmcError(f"this machine lacks a driver for CUDA 12, and has {version // 1000}")
    return [_card(number) for number in range(_integer("cuDeviceGetCount"))]


def _card(number: int) -> Card:
    name = ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), number)
    major, minor = (_integer("cuDeviceGetAttribute", part, number) for part in (_MAJOR, _MINOR))
    return Card(number, name.value.decode(), 10 * major + minor)


def _integer(function: str, *arguments: int) -> int:
    value = ctypes.c_int()
    call(function, ctypes.byref(value), *arguments)
    return value.value

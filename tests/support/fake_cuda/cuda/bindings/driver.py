"""cuda-python's driver module, with files in $FAKE_CUDA_DIR for the GPUs' memory.

It keeps the driver's rules: calls need a context, new memory is dirty, a stream's work happens only
when it is waited for, and a handle is for a whole allocation of another process that still lives.
"""

import ctypes
import functools
import itertools
import mmap
import os
import threading
from collections import Counter, defaultdict, deque
from enum import IntEnum
from pathlib import Path
from types import SimpleNamespace

import psutil

TOTAL_BYTES = 64 << 20
NAME = b"Fake GPU"
CU_MEMHOSTALLOC_PORTABLE = 1


class CUresult(IntEnum):
    CUDA_SUCCESS = 0
    CUDA_ERROR_INVALID_VALUE = 1
    CUDA_ERROR_OUT_OF_MEMORY = 2
    CUDA_ERROR_NO_DEVICE = 100
    CUDA_ERROR_INVALID_CONTEXT = 201
    CUDA_ERROR_INVALID_HANDLE = 400


class CUipcMem_flags(IntEnum):
    CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1


class CUevent_flags(IntEnum):
    CU_EVENT_BLOCKING_SYNC = 1
    CU_EVENT_DISABLE_TIMING = 2


class CUstream_flags(IntEnum):
    CU_STREAM_NON_BLOCKING = 1


class _Opaque:
    def __init__(self, value):
        self._value = value

    def __int__(self):
        return self._value


CUdevice, CUcontext, CUdeviceptr, CUstream, CUevent = (
    type(name, (_Opaque,), {})
    for name in ("CUdevice", "CUcontext", "CUdeviceptr", "CUstream", "CUevent")
)


class CUuuid(SimpleNamespace):
    pass


class CUipcMemHandle:
    def __init__(self):
        self._bytes = ctypes.create_string_buffer(64)

    def getPtr(self):
        return ctypes.addressof(self._bytes)


class _Failure(Exception):
    pass


queued = defaultdict(deque)  # each stream's work, by GPU and stream
_ids = itertools.count(1)
_contexts = defaultdict(list)  # by thread
_stream_gpus, _events, _mapped, _opened = {}, {}, {}, Counter()
_running = threading.Lock()


def _require(condition, error):
    if not condition:
        raise _Failure(CUresult[f"CUDA_ERROR_{error}"])


def _api(outputs):
    def decorate(function):
        @functools.wraps(function)
        def call(*arguments):
            try:
                return CUresult.CUDA_SUCCESS, *(function(*arguments) or ())
            except _Failure as failure:
                return failure.args[0], *[None] * outputs

        return call

    return decorate


def _visible():
    return [int(gpu) for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if gpu]


def _gpu():
    _require(stack := _contexts[threading.get_ident()], "INVALID_CONTEXT")
    return stack[-1]


def _queue(stream):
    _require(_stream_gpus.get(int(stream), _gpu()) == _gpu(), "INVALID_HANDLE")
    return queued[_gpu(), int(stream)]


def _folder():
    return Path(os.environ["FAKE_CUDA_DIR"])


def _owner(path):
    return int(path.name.split("-")[1])


def _lives(path):
    return path.exists() and psutil.pid_exists(_owner(path))


def _free_bytes():
    return TOTAL_BYTES - sum(p.stat().st_size for p in _folder().glob(f"{_gpu()}-*") if _lives(p))


def _map(memory, path=None):
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    _mapped[address] = memory, path
    return address


def _map_file(path):
    with path.open("r+b") as file:
        return _map(mmap.mmap(file.fileno(), 0), path)


def _check_range(address, size):
    """Pageable host memory is refused too, since copies of it are not asynchronous."""
    _require(
        any(0 <= address - base <= len(data) - size for base, (data, _) in _mapped.copy().items()),
        "INVALID_VALUE",
    )


def _own(address):
    _require(address in _mapped and address not in _opened, "INVALID_VALUE")
    return _mapped[address][1]


@_api(0)
def cuInit(Flags):
    _require(_visible(), "NO_DEVICE")


@_api(1)
def cuDeviceGetCount():
    return [len(_visible())]


@_api(1)
def cuDeviceGet(ordinal):
    return [CUdevice(ordinal)]


@_api(1)
def cuDeviceGetUuid(dev):
    return [CUuuid(bytes=bytes(15) + bytes([_visible()[int(dev)]]))]


@_api(1)
def cuDeviceGetName(length, dev):
    return [NAME.ljust(length, b"\0")]


@_api(1)
def cuDevicePrimaryCtxRetain(dev):
    return [CUcontext(_visible()[int(dev)])]


@_api(0)
def cuCtxPushCurrent(ctx):
    _contexts[threading.get_ident()].append(int(ctx))


@_api(1)
def cuCtxPopCurrent():
    return [CUcontext(_contexts[threading.get_ident()].pop())]


@_api(2)
def cuMemGetInfo():
    return _free_bytes(), TOTAL_BYTES


@_api(1)
def cuMemAlloc(bytesize):
    _require(bytesize, "INVALID_VALUE")
    _require(bytesize <= _free_bytes(), "OUT_OF_MEMORY")
    path = _folder() / f"{_gpu()}-{os.getpid()}-{next(_ids)}"
    path.write_bytes(b"\xff" * bytesize)
    return [CUdeviceptr(_map_file(path))]


@_api(0)
def cuMemFree(dptr):
    _own(int(dptr)).unlink()
    _mapped.pop(int(dptr))[0].close()


@_api(1)
def cuMemHostAlloc(bytesize, Flags):
    _gpu()
    return [_map(mmap.mmap(-1, bytesize))]


@_api(1)
def cuIpcGetMemHandle(dptr):
    handle = CUipcMemHandle()
    handle._bytes.raw = _own(int(dptr)).name.encode().rjust(64, b"\0")
    return [handle]


@_api(1)
def cuIpcOpenMemHandle(handle, Flags):
    path = _folder() / handle._bytes.raw.lstrip(b"\0").decode()
    _require(path.is_file() and _lives(path), "INVALID_HANDLE")
    _require(_owner(path) != os.getpid(), "INVALID_CONTEXT")
    _require(Flags or path.name.startswith(f"{_gpu()}-"), "INVALID_VALUE")
    with _running:
        address = next((base for base in _opened if _mapped[base][1] == path), 0) or _map_file(path)
        _opened[address] += 1
    return [CUdeviceptr(address)]


@_api(0)
def cuIpcCloseMemHandle(dptr):
    with _running:
        _require(_opened[int(dptr)], "INVALID_VALUE")
        _opened[int(dptr)] -= 1
        if not _opened[int(dptr)]:
            del _opened[int(dptr)]
            _mapped.pop(int(dptr))[0].close()


@_api(1)
def cuStreamCreate(Flags):
    _stream_gpus[stream := next(_ids)] = _gpu()
    return [CUstream(stream)]


@_api(0)
def cuMemsetD8Async(dstDevice, uc, N, hStream):
    _check_range(int(dstDevice), N)
    _queue(hStream).append(lambda: ctypes.memset(int(dstDevice), uc, N))


@_api(0)
def cuMemcpyAsync(dst, src, ByteCount, hStream):
    _check_range(int(dst), ByteCount)
    _check_range(int(src), ByteCount)
    _queue(hStream).append(lambda: ctypes.memmove(int(dst), int(src), ByteCount))


@_api(1)
def cuEventCreate(Flags):
    _events[event := next(_ids)] = SimpleNamespace(gpu=_gpu(), queue=None)
    return [CUevent(event)]


@_api(0)
def cuEventRecord(hEvent, hStream):
    event = _events[int(hEvent)]
    _require(event.gpu == _gpu(), "INVALID_HANDLE")
    event.queue = _queue(hStream)
    event.queue.append(lambda: setattr(event, "queue", None))


@_api(0)
def cuEventSynchronize(hEvent):
    event = _events[int(hEvent)]
    with _running:
        while event.queue:
            event.queue.popleft()()


@_api(0)
def cuEventDestroy(hEvent):
    del _events[int(hEvent)]

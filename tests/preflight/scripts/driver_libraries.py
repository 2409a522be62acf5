"""A sitecustomize that fakes libnvidia-ml and libibverbs, below the real bindings.

Functions, arguments and return codes follow nvml.h. The values come from machine.json in the same
directory.
"""

import ctypes
import json
import os
import time

NOT_SUPPORTED, NOT_FOUND = 3, 6
P2P_OK, P2P_NOT_SUPPORTED = 0, 5
MIG_HANDLES = 1000

with open(os.path.join(os.path.dirname(__file__), "machine.json")) as file:
    MACHINE = json.load(file)


def set_values(*pairs):
    for reference, value in zip(pairs[::2], pairs[1::2]):
        if value is None:
            return NOT_SUPPORTED
        getattr(reference, "_obj", reference).value = value
    return 0


def set_fields(reference, **fields):
    for name, value in fields.items():
        setattr(reference._obj, name, value)
    return 0


def set_handle(reference, number):
    ctypes.c_void_p.from_buffer(reference._obj).value = number
    return 0


def get_handle_number(handle):
    return ctypes.cast(handle, ctypes.c_void_p).value


def get_gpu(handle):
    return MACHINE["gpus"][get_handle_number(handle) % MIG_HANDLES - 1]


class Nvml:
    def nvmlInitWithFlags(self, flags):
        while MACHINE["init"] == "hang":
            time.sleep(60)
        return MACHINE["init"]

    def nvmlSystemGetDriverVersion(self, text, size):
        return set_values(text, MACHINE["driver"].encode())

    def nvmlSystemGetCudaDriverVersion_v2(self, version):
        return set_values(version, MACHINE["cuda"])

    def nvmlDeviceGetCount_v2(self, count):
        return set_values(count, len(MACHINE["gpus"]))

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        return MACHINE["gpus"][index.value].get("code") or set_handle(handle, index.value + 1)

    def nvmlDeviceGetName(self, handle, text, size):
        return set_values(text, get_gpu(handle)["name"].encode())

    def nvmlDeviceGetUUID(self, handle, text, size):
        slot = get_handle_number(handle) // MIG_HANDLES
        return set_values(
            text, (get_gpu(handle)["mig"][slot - 1] if slot else get_gpu(handle)["uuid"]).encode()
        )

    def nvmlDeviceGetPciInfo_v3(self, handle, info):
        return set_fields(info, domain=0, bus=get_gpu(handle)["bus"], device=0)

    def nvmlDeviceGetMemoryInfo(self, handle, info):
        total, used = get_gpu(handle)["gb"] << 30, get_gpu(handle).get("used_mb", 400) << 20
        return set_fields(info, total=total, used=used, free=total - used)

    def nvmlDeviceGetCudaComputeCapability(self, handle, major, minor):
        return set_values(major, get_gpu(handle)["sm"] // 10, minor, get_gpu(handle)["sm"] % 10)

    def nvmlDeviceGetComputeMode(self, handle, mode):
        return set_values(mode, get_gpu(handle).get("compute_mode", 0))

    def nvmlDeviceGetComputeRunningProcesses_v3(self, handle, count, processes):
        running = get_gpu(handle).get("processes", 0)
        set_values(count, running)
        return 7 if running and processes is None else 0  # INSUFFICIENT_SIZE

    def nvmlDeviceGetTotalEccErrors(self, handle, kind, counter, count):
        assert (kind.value, counter.value) == (1, 0)  # uncorrected, volatile
        return set_values(count, get_gpu(handle).get("ecc"))

    def nvmlDeviceGetRemappedRows(self, handle, correctable, uncorrectable, pending, failed):
        return set_values(
            pending, get_gpu(handle).get("pending", 0), failed, get_gpu(handle).get("failed", 0)
        )

    def nvmlDeviceGetMigMode(self, handle, current, pending):
        return set_values(current, 1 if "mig" in get_gpu(handle) else None)

    def nvmlDeviceGetMaxMigDeviceCount(self, handle, count):
        return set_values(count, 7)

    def nvmlDeviceGetMigDeviceHandleByIndex(self, handle, slot, instance):
        if slot.value >= len(get_gpu(handle)["mig"]):
            return NOT_FOUND
        return set_handle(instance, get_handle_number(handle) + MIG_HANDLES * (slot.value + 1))

    def nvmlDeviceGetP2PStatus(self, handle, other, capability, status):
        is_supported = get_gpu(handle).get("nvlinks" if capability == 2 else "p2p")
        return set_values(status, P2P_OK if is_supported else P2P_NOT_SUPPORTED)

    def nvmlDeviceGetFieldValues(self, handle, count, values):
        links = get_gpu(handle).get("nvlinks")
        values_by_field = {90: links and 25000, 91: links, 230: get_gpu(handle).get("recovery")}
        for field in values._obj:
            value = values_by_field.get(field.fieldId)
            field.nvmlReturn = NOT_SUPPORTED if value is None else 0
            field.value.uiVal = value or 0
        return 0

    def nvmlDeviceGetMaxPcieLinkGeneration(self, handle, generation):
        return set_values(generation, 4)

    def nvmlDeviceGetCurrPcieLinkWidth(self, handle, width):
        return set_values(width, 16)


class Verbs:
    def ibv_get_device_list(self, count):
        set_values(count, MACHINE["verbs_devices"])


def load_library(name, *args, real=ctypes.CDLL, **kwargs):
    for prefix, key, library in (
        ("libnvidia-ml", "init", Nvml),
        ("libibverbs", "verbs_devices", Verbs),
        ("libcuda", "libcuda", object),
    ):
        if str(name).startswith(prefix):
            if MACHINE[key] is None:
                raise OSError(f"{name}: cannot open shared object file")
            return library()
    return real(name, *args, **kwargs)


ctypes.CDLL = load_library

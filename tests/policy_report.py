"""Build jobs that import nothing, since the build server has no PyTorch."""

import ctypes
import os


class PolicyReport:
    def write(self, path):
        path.write_text(str(os.sched_getscheduler(0)))


class DeviceReport:
    def write(self, path):
        path.write_text(str(ctypes.CDLL("libcudart.so.13").cudaGetDevice(ctypes.byref(ctypes.c_int()))))

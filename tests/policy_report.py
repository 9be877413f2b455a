"""A build job that imports nothing, since the build server has no PyTorch."""

import os


class PolicyReport:
    def write(self, path):
        path.write_text(str(os.sched_getscheduler(0)))

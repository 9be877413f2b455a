"""Run the twelve workloads into results.json. Arguments go to `torch-tvm bench`: python benchmarks/run.py --jobs 12"""

import sys
from pathlib import Path

from torch_tvm_backend.tools.cli import main

if __name__ == "__main__":
    main(["bench", "--output", str(Path(__file__).with_name("results.json")), *sys.argv[1:]])

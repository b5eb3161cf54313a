"""The measurements behind docs/performance.md. Run one with `python -m benchmarks NAME`.

A benchmark is a module with `add_arguments(parser)` and `run(options)`.
"""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "tests"))  # for the generated models in `support`

"""What the benchmarks of the real model share."""

from pathlib import Path

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAUNCH = Path(__file__).parents[1] / "launch.py"

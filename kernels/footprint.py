"""What a GEMM's tile needs of an SM, known before compiling it. Large tiles compile slowest."""

from typing import NamedTuple

MOST_REGISTERS = 255  # of a thread


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    step_bytes: int  # that one step of the loop loads for its product

    def fits(self, shared_bytes: int) -> bool:
        """By lower bounds: the fp32 sums alone would spill, or the loads in flight overflow."""
        sums = self.rows * self.columns / (32 * self.warps)
        return sums <= MOST_REGISTERS and (self.stages - 1) * self.step_bytes <= shared_bytes

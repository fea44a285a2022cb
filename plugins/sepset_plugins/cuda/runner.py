"""The runner of contraction plans on the GPU."""

import math
from typing import override

import numpy as np

from sepset import toolkit
from sepset.plugin import Declined
from sepset_kernels.jit import Indices
from sepset_kernels.semirings import MAX, Semiring
from sepset_plugins.cuda.device import get_usable_gpu_memory
from sepset_plugins.cuda.program import DeviceProgram
from sepset_plugins.cuda.workspace import CudaWorkspace

_RUN_OPERATIONS = 2e5  # the copies and the waits of one run
_LAUNCH_OPERATIONS = 4e3
_HOST_OPERATIONS_PER_ROW = 10
_MAX_LANE_COUNT = 1 << 17  # occupies a large GPU even if the tables are tiny
_MAX_CONCURRENT_RUNS = 6  # blocks of rows, so that copies and the host's work overlap the kernels
_BLOCK_MEMORY_FRACTION = 1 / 32  # of the GPU's memory, for the tables of one block of rows
_RETAINED_MEMORY_FRACTION = 1 / 8
_MAX_STATE_COUNT = 2**15  # codes are 16-bit integers


class CudaRunner(toolkit.PlanRunner):
    """Runs a plan on the GPU. The program stays there between queries, and so do the tables unless they are large."""

    speedup = 80.0
    code_dtype = np.int16

    def __init__(self, plan: toolkit.Plan, limits: toolkit.ResourceLimits) -> None:
        self._device_bytes = get_usable_gpu_memory()
        self._programs: dict[bool, DeviceProgram] = {}
        super().__init__(plan, limits)

    @classmethod
    @override
    def get_device_memory(cls) -> float:
        return get_usable_gpu_memory()

    @classmethod
    @override
    def choose_lane_count(cls, plan: toolkit.Plan, row_count: int, limits: toolkit.ResourceLimits) -> int:
        row_bytes = 8 * (plan.buffer_size + 3 * plan.leaf_count)
        max_lane_count = min(_BLOCK_MEMORY_FRACTION * get_usable_gpu_memory() / row_bytes, _MAX_LANE_COUNT)
        if max_lane_count < 2:
            return 1
        # A power of two keeps the rows aligned, and does not change with every fluctuation of the free memory.
        return min(1 << int(math.log2(max_lane_count)), row_count)

    @override
    def create_workspace(self, semiring: Semiring) -> CudaWorkspace:
        is_maximizing = semiring is MAX
        if is_maximizing not in self._programs:
            self._programs[is_maximizing] = DeviceProgram(self.plan, is_maximizing)
        return CudaWorkspace(self.plan, semiring, self._programs[is_maximizing])

    @override
    def estimate_operations(self) -> float:
        plan = self.plan
        launch_count = plan.steps.size * (3 if plan.output_spec.needs_downward_pass else 1)
        overhead = _RUN_OPERATIONS + _LAUNCH_OPERATIONS * launch_count + _HOST_OPERATIONS_PER_ROW * plan.lane_count
        return plan.slice_count * overhead + plan.operations / self.speedup

    @override
    def should_retain_workspaces(self) -> bool:
        return self.plan.memory <= _RETAINED_MEMORY_FRACTION * self._device_bytes

    @property
    @override
    def is_distributed(self) -> bool:
        return False

    @property
    @override
    def divides_steps(self) -> bool:
        return self.plan.lane_count == 1

    @property
    @override
    def max_concurrent_runs(self) -> int:
        return 1 if self.divides_steps else min(self.limits.threads, _MAX_CONCURRENT_RUNS)


def check_state_counts(sizes: Indices) -> Declined | None:
    """Decline a model that has a variable with too many states for `CudaRunner`."""
    if sizes.max(initial=0) > _MAX_STATE_COUNT:
        return Declined(f"a variable has more than {_MAX_STATE_COUNT:,} states")
    return None

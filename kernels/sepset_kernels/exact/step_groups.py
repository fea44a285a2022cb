"""The partition of a contraction tree into jobs that threads can run concurrently."""

from sepset_kernels.jit import Flags, Floats, Indices, Records, kernel


@kernel(interpretable=True)
def group_steps(
    nodes: Records, costs: Floats, is_large: Flags, min_job_cost: float, job_roots: Indices, depths: Indices
) -> None:
    """Partition the steps into jobs: each large step by itself, and connected groups of about `min_job_cost`.

    costs: (node_count,), zero for the leaves; overwritten. is_large: (node_count,).
    job_roots: (node_count,), written for the steps: the last step of the job.
    depths: (node_count,), written for the steps: the number of later jobs on the path to the root.
    """
    leaf_count = nodes.size // 2 + 1
    for step_index in range(leaf_count, nodes.size):
        for operand_index in (nodes[step_index].operand_a, nodes[step_index].operand_b):
            if costs[operand_index] < min_job_cost and not is_large[operand_index]:
                costs[step_index] += costs[operand_index]
    job_roots[nodes.size - 1] = nodes.size - 1
    depths[nodes.size - 1] = 0
    for step_index in range(nodes.size - 1, leaf_count - 1, -1):
        for operand_index in (nodes[step_index].operand_a, nodes[step_index].operand_b):
            starts_job = is_large[step_index] | is_large[operand_index] | (costs[operand_index] >= min_job_cost)
            job_roots[operand_index] = operand_index if starts_job else job_roots[step_index]
            depths[operand_index] = depths[step_index] + starts_job

"""Share each job's tasks among the threads.

A thread takes a task only when it is about to run it. So the caller never waits for one that is asleep or has
lost its core, as it would at a barrier, unless that thread is in the middle of a task.
"""

from workbench.engines.runners.kernels.cpu import jobs
from workbench.engines.runners.kernels.cpu.jobs import (
    CURRENT_JOB,
    DONE,
    IS_CLOSED,
    NUM_TASKS,
    REMAINING,
    YIELD_FUNCTION,
)
from workbench.engines.runners.kernels.cpu.source import (
    attention,
    linear,
    lora,
    packing,
    recurrence,
    rows,
    unpacked,
)
from workbench.engines.runners.kernels.cpu.source.rows import ROWS_PER_TASK
from workbench.engines.runners.kernels.cpu.source.simd import (
    atomic_increment,
    atomic_load,
    atomic_store,
    call_function,
    compare_and_swap,
    integers,
    kernel,
    record_at,
)

_JOB_BYTES = jobs.JOB.itemsize
_SPINS = 4000  # a few microseconds, after which the core is offered to any other thread
_job_at, _pack_at, _linear_at, _norm_at, _attention_at = map(
    record_at,
    (jobs.JOB, jobs.PACK_ARGUMENTS, jobs.LINEAR_ARGUMENTS, jobs.NORM_ARGUMENTS, jobs.ATTENTION_ARGUMENTS),
)
_convolve_at, _recur_at, _lora_at, _unpacked_at = map(
    record_at, (jobs.CONVOLVE_ARGUMENTS, jobs.RECUR_ARGUMENTS, jobs.LORA_ARGUMENTS, jobs.UNPACKED_ARGUMENTS)
)


def main(
    control: int, scratch: int, first_job: int, num_jobs: int, num_threads: int, max_yields: int
) -> None:
    """Run the jobs, or without any, help the thread that does. Python calls only this function."""
    if first_job:
        _run_jobs(control, scratch, first_job, num_jobs, num_threads)
    else:
        _assist(control, scratch, max_yields)


@kernel
def _run_jobs(control: int, scratch: int, first_job: int, num_jobs: int, num_threads: int) -> None:
    for job in range(first_job, first_job + num_jobs * _JOB_BYTES, _JOB_BYTES):
        num_tasks = _count_tasks(job, num_threads)
        if num_tasks == 1:
            _run_task(job, 0, 1, scratch)
            continue
        integers(control)[CURRENT_JOB], integers(control)[NUM_TASKS], integers(control)[DONE] = (
            job,
            num_tasks,
            0,
        )
        atomic_store(control + 8 * REMAINING, num_tasks)
        _run_tasks(control, scratch)
        spins = 0
        while atomic_load(control + 8 * DONE) < num_tasks:
            spins += 1
            if spins > _SPINS:
                call_function(integers(control)[YIELD_FUNCTION])


@kernel
def _assist(control: int, scratch: int, max_yields: int) -> None:
    """Take tasks as they come. Return once there has been none for `max_yields` offers of the core."""
    spins = 0
    while spins < _SPINS + max_yields and not atomic_load(control + 8 * IS_CLOSED):
        spins = 0 if _run_tasks(control, scratch) else spins + 1
        if spins > _SPINS:
            call_function(integers(control)[YIELD_FUNCTION])


@kernel
def _run_tasks(control: int, scratch: int) -> bool:
    """Run tasks until none is left, and return whether there was any."""
    has_run = False
    while True:
        remaining = atomic_load(control + 8 * REMAINING)
        if not remaining:
            return has_run
        if compare_and_swap(control + 8 * REMAINING, remaining, remaining - 1):
            # The job cannot change while this task is not done.
            num_tasks, has_run = integers(control)[NUM_TASKS], True
            _run_task(integers(control)[CURRENT_JOB], num_tasks - remaining, num_tasks, scratch)
            atomic_increment(control + 8 * DONE)


@kernel
def _count_tasks(address: int, num_threads: int) -> int:
    job = _job_at(address)
    if job.kind == jobs.PACK:
        return _pack_at(job.arguments).num_panels  # type: ignore[no-any-return]
    if job.kind == jobs.LINEAR:
        return linear.count_tasks(_linear_at(job.arguments), job.num_rows, num_threads)
    if job.kind == jobs.UNPACKED:
        return unpacked.count_tasks(_unpacked_at(job.arguments), job.num_rows, num_threads)
    if job.kind == jobs.ATTEND:
        return attention.count_tasks(_attention_at(job.arguments), job.num_rows, num_threads)
    if job.kind == jobs.CONVOLVE:
        return recurrence.count_convolve_tasks(_convolve_at(job.arguments), job.num_rows)
    if job.kind == jobs.RECUR:
        return job.num_rows * _recur_at(job.arguments).num_heads  # type: ignore[no-any-return]
    rows_per_task = lora.ROWS_PER_TASK if job.kind == jobs.LORA else ROWS_PER_TASK
    return -(-job.num_rows // rows_per_task)  # type: ignore[no-any-return]


@kernel
def _run_task(address: int, task: int, num_tasks: int, scratch: int) -> None:
    job = _job_at(address)
    if job.kind == jobs.PACK:
        packing.run_task(_pack_at(job.arguments), task, scratch)
    elif job.kind == jobs.LINEAR:
        linear.run_task(_linear_at(job.arguments), job.num_rows, task, num_tasks, scratch)
    elif job.kind == jobs.UNPACKED:
        unpacked.run_task(_unpacked_at(job.arguments), job.num_rows, task, num_tasks, scratch)
    elif job.kind == jobs.ATTEND:
        attention.run_task(_attention_at(job.arguments), job.num_rows, task, num_tasks, scratch)
    elif job.kind == jobs.CONVOLVE:
        recurrence.convolve(_convolve_at(job.arguments), task)
    elif job.kind == jobs.RECUR:
        recurrence.recur(_recur_at(job.arguments), task)
    elif job.kind == jobs.LORA:
        lora.run_task(_lora_at(job.arguments), job.num_rows, task, scratch)
    else:
        for row in range(task * ROWS_PER_TASK, min(job.num_rows, (task + 1) * ROWS_PER_TASK)):
            if job.kind == jobs.NORM:
                rows.normalize_row(_norm_at(job.arguments), row)
            elif job.kind == jobs.ROUND:
                linear.round_row(_linear_at(job.arguments), row, scratch)
            else:
                rows.store_row(_attention_at(job.arguments), row)

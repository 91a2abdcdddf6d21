"""Run a view's linear layers in the CPU kernels, on the object's own weights.

torch's products are slow for the few rows of a decode step, and its threads would compete with ours.
"""

import torch
from torch import Tensor, nn

from workbench.engines.runners.kernels.cpu import jobs
from workbench.engines.runners.kernels.cpu.pool import Arguments, Program, ThreadPool


class UnpackedLinear(nn.Linear):
    """An UnpackedLinear computes what nn.Linear does, without gradients."""

    pool: ThreadPool
    arguments: Arguments
    program: Program

    def forward(self, rows: Tensor) -> Tensor:
        # The aliases keep the memory alive, should the notebook replace a parameter's data meanwhile.
        weight, bias = self.weight.detach(), None if self.bias is None else self.bias.detach()
        rows = rows.contiguous()
        if not self._fits(rows, weight, bias):
            return super().forward(rows)
        num_outputs, size = weight.shape
        outputs = rows.new_empty((*rows.shape[:-1], num_outputs))
        self.arguments.replace(
            weight.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            size,
            num_outputs,
            rows.data_ptr(),
            outputs.data_ptr(),
        )
        self.pool.run(self.program, rows.numel() // size)
        return outputs

    def _fits(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        """Check all that the kernel relies on."""
        return (
            _is_plain(rows)
            and _is_plain(weight)
            and weight.shape[1:] == rows.shape[-1:]
            and weight.shape[1] % self.pool.target.lanes == 0
            and (bias is None or (_is_plain(bias) and bias.shape == weight.shape[:1]))
        )


def use_kernels(view: nn.Module, pool: ThreadPool) -> None:
    arguments = Arguments(jobs.UNPACKED_ARGUMENTS)
    shared = {"pool": pool, "arguments": arguments, "program": Program([(jobs.UNPACKED, arguments)])}
    for module in view.modules():
        if type(module) is nn.Linear:
            module.__class__ = UnpackedLinear
            vars(module).update(shared)


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.dtype is torch.float32
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and tensor.data_ptr() != 0
    )

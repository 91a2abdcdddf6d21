"""The linear and normalizing kernels against torch, on sizes that no vector width divides."""

import random

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.support.kernels import guarded, guarded_copy
from workbench.engines.runners.kernels.cpu import formats, jobs
from workbench.engines.runners.kernels.cpu.library import compile_for
from workbench.engines.runners.kernels.cpu.linear import LinearMethod
from workbench.engines.runners.kernels.cpu.pool import Arguments, Program
from workbench.engines.runners.kernels.cpu.target import Target
from workbench.engines.runners.transformers.layers.kernel_linear import as_stored
from workbench.engines.runners.transformers.live.unpacked_linear import use_kernels

ACTIVATIONS = {jobs.SILU: functional.silu, jobs.GELU_TANH: lambda x: functional.gelu(x, approximate="tanh")}
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def stored(tensor):
    return guarded_copy(as_stored(tensor))


def unpacked(matrix):
    return torch.from_numpy(matrix.rows(np.arange(matrix.num_outputs)))


def rounded(rows):
    groups = functional.pad(rows, (0, -rows.shape[1] % 32)).unflatten(1, (-1, 32))
    scales = groups.abs().amax(-1, keepdim=True).clamp(1e-30) * (1 / 32767)
    return ((groups * (1 / scales)).round() * scales).flatten(1)[:, : rows.shape[1]]


@pytest.mark.colab
@pytest.mark.parametrize("quantize", [None, "8bit", "4bit"])
def test_any_product_equals_torchs(threads, quantize):
    method = LinearMethod(threads, quantize)
    for seed in range(60):
        rng, _ = random.Random(seed), torch.manual_seed(seed)
        size, width = rng.choice([1, 7, 32, 33, 130, 517]), rng.choice([1, 5, 31, 64, 97, 200])
        count, activation = rng.choice([1, 2, 3, 5, 6, 7, 13, 150]), rng.choice([jobs.PLAIN, *ACTIVATIONS])
        parts = [(torch.randn(width, size) / size**0.5).to(rng.choice(DTYPES)) for _ in range(2)]
        biases = [torch.randn(width).to(part.dtype) if rng.random() < 0.5 else None for part in parts]
        rows, addend = torch.randn(count, size), torch.randn(count, 2 * width)
        matrix = method.pack(
            list(map(stored, parts)), [None if bias is None else stored(bias) for bias in biases], activation
        )
        weights = [unpacked(method.pack([stored(part)])) if quantize else part.float() for part in parts]
        given = rounded(rows) if quantize else rows
        sums = [given @ w.T + (0 if b is None else b) for w, b in zip(weights, biases, strict=True)]

        outputs = guarded(count * matrix.num_outputs).reshape(count, -1)
        room = guarded(count * formats.rounded_row_bytes(size), np.uint8)
        threads.run(Program(matrix.jobs_for(stored(rows), outputs, room)), count)
        for found, added in ((outputs, 0), (matrix.apply(rows.numpy(), addend.numpy()), addend)):
            expected = torch.cat(sums, 1) + added
            if activation:
                expected = ACTIVATIONS[activation](expected[:, :width]) * expected[:, width:]
            torch.testing.assert_close(torch.from_numpy(found), expected, atol=3e-5, rtol=1e-5)
        assert np.array_equal(matrix.apply(rows[-1:].numpy())[0], outputs[-1]), "alone as in company"


@pytest.mark.colab
@torch.no_grad()
def test_any_product_on_unpacked_weights_equals_torchs(threads):
    for seed in range(60):
        rng, _ = random.Random(seed), torch.manual_seed(seed)
        size, width = rng.choice([7, 16, 48, 528]), rng.choice([1, 5, 6, 31, 97, 600])
        count, layer = rng.choice([0, 1, 2, 3, 5, 13, 64, 65, 150]), torch.nn.Linear(size, width, seed % 2)
        rows = torch.randn(count, size)
        expected = layer(rows)
        use_kernels(layer, threads)
        torch.testing.assert_close(found := layer(rows[None])[0], expected, atol=1e-5, rtol=1e-5)
        if count and size != 7:
            assert torch.equal(layer(rows[-1]), found[-1]), "alone as in company"
            arguments = Arguments(
                jobs.UNPACKED_ARGUMENTS,
                weights=stored(layer.weight),
                bias=None if layer.bias is None else stored(layer.bias),
                num_inputs=size,
                num_outputs=width,
                inputs=stored(rows),
                outputs=(outputs := guarded(count * width)),
            )
            threads.run(Program([(jobs.UNPACKED, arguments)]), count)
            assert np.array_equal(outputs, found.flatten())


@torch.no_grad()
def test_weights_that_the_kernel_cannot_read_are_left_to_torch(threads):
    layer, rows = torch.nn.Linear(32, 32), torch.randn(3, 32)
    use_kernels(layer, threads)
    layer.weight.data = layer.weight.data.T
    torch.testing.assert_close(layer(rows), rows @ layer.weight.T + layer.bias)
    with pytest.raises(RuntimeError, match="shapes"):
        layer(rows[:, :16])
    torch.testing.assert_close(layer.double()(rows.double()), rows.double() @ layer.weight.T + layer.bias)


@pytest.mark.parametrize("dtype", DTYPES)
def test_weights_are_kept_exactly_and_in_as_few_bits_as_that_takes(threads, dtype):
    weight = (torch.randn(70, 45, generator=torch.manual_seed(0)) * torch.logspace(-7, 3, 45)).to(dtype)
    for given in (weight, weight.float()):
        matrix = LinearMethod(threads).pack([stored(given)])
        assert torch.equal(unpacked(matrix), weight.float())
        assert f"torch.{matrix.format_name}" == str(dtype)


@pytest.mark.parametrize(("quantize", "gguf_type"), [("8bit", "Q8_0"), ("4bit", "Q4_0")])
def test_quantized_weights_are_as_small_as_llama_cpps_and_closer(threads, quantize, gguf_type):
    gguf = pytest.importorskip("gguf")
    weight = np.random.default_rng(0).standard_t(4, (128, 256)).astype(np.float32) / 50
    kind = gguf.GGMLQuantizationType[gguf_type]
    theirs, ours = gguf.quantize(weight, kind), LinearMethod(threads, quantize).pack([weight])
    assert ours.num_bytes == theirs.nbytes == formats.num_bytes(formats.NAMES.index(quantize), weight.size)
    errors = [
        np.linalg.norm(found - weight) for found in (unpacked(ours).numpy(), gguf.dequantize(theirs, kind))
    ]
    assert errors[0] < errors[1]


@pytest.mark.parametrize("quantize", [None, "8bit", "4bit"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_shows_in_its_output_alone(threads, quantize, poison):
    weight = np.ones((40, 50), np.float32)
    weight[17, 41] = poison
    [outputs] = LinearMethod(threads, quantize).pack([weight]).apply(np.ones((1, 50), np.float32))
    assert np.flatnonzero(~np.isfinite(outputs)).tolist() == [17]


@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e30, 0])
def test_an_extreme_input_of_quantized_weights_shows_in_its_row_alone(threads, poison):
    rows = np.ones((3, 50), np.float32)
    rows[1] = 0
    rows[1, 41] = poison
    outputs = LinearMethod(threads, "8bit").pack([np.ones((4, 50), np.float32)]).apply(rows)
    np.testing.assert_allclose(outputs[:, 0], [50, poison if np.isfinite(poison) else np.nan, 50], rtol=1e-3)


def test_any_norm_equals_torchs(threads):
    for seed in range(20):
        rng, _ = random.Random(seed), torch.manual_seed(seed)
        size, count, is_sandwich = rng.choice([1, 3, 16, 47, 300]), rng.choice([1, 2, 40]), seed % 2
        (residual, update), (weight, update_weight) = torch.randn(2, count, size), torch.randn(2, size)
        own, outputs = stored(residual), guarded(count * size).reshape(count, size)
        arguments = Arguments(
            jobs.NORM_ARGUMENTS,
            residual=own,
            update=stored(update),
            update_weight=stored(update_weight) if is_sandwich else None,
            weight=stored(weight),
            outputs=outputs,
            size=size,
            epsilon=0.01,
        )
        threads.run(Program([(jobs.NORM, arguments)]), count)
        residual += functional.rms_norm(update, [size], update_weight, 0.01) if is_sandwich else update
        torch.testing.assert_close(torch.from_numpy(own), residual)
        torch.testing.assert_close(
            torch.from_numpy(outputs), functional.rms_norm(residual, [size], weight, 0.01)
        )


def test_shapes_that_do_not_fit_never_reach_the_kernels(threads):
    method, weight = LinearMethod(threads), np.ones((4, 6), np.float32)
    for wrong in (
        lambda: method.pack([weight, weight[:, :5]]),
        lambda: method.pack([weight], [weight[0]]),
        lambda: method.pack([weight]).apply(weight.T),
    ):
        with pytest.raises(ValueError, match="not fit"):
            wrong()
    with pytest.raises(IndexError):
        method.pack([weight]).rows(np.array([4]))


@pytest.mark.parametrize(
    ("target", "magic"),
    [
        (Target("x86_64-unknown-linux-gnu", "haswell", "+avx2", 8), b"\x7fELF"),
        (Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512bw", 16), b"\x7fELF"),
        (Target("arm64-apple-darwin", "apple-m1", "", 4), b"\xcf\xfa\xed\xfe"),
    ],
    ids=["AVX2", "AVX-512", "Apple silicon"],
)
def test_the_kernels_compile_for_other_processors(target, magic):
    assert compile_for(target).startswith(magic)

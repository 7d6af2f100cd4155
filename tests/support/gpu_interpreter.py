"""Running the GPU kernels in Mosaic's interpreter.

It runs Hopper's path as it is. It has neither mma nor cp.async, so the paths of other cards run
with the models of those two that are in this file.
"""

from contextlib import contextmanager

import jax
import jax.numpy as jnp

H100, A100, A10, B200 = 9.0, 8.0, 8.6, 10.0


def model_mma(monkeypatch, plgpu):
    def mma(total, left, right):
        return total + jnp.dot(left.astype(total.dtype), right.astype(total.dtype))

    monkeypatch.setattr(plgpu, "mma", mma)
    monkeypatch.setattr(
        "jaxinfer.kernels.gpu.attention_kernel._as_left_operand", lambda product: product
    )


def model_cp_async(monkeypatch, plgpu):
    """A queue of copies with a barrier each, so that waiting for too few of them is a race."""
    from jax.experimental import pallas as pl

    kernel, copy, depth, queue = plgpu.kernel, plgpu.copy_gmem_to_smem, 32, {}

    def kernel_with_queue(body, *, scratch_types=(), **options):
        def with_queue(*refs):
            *refs, queue["barriers"], queue["started"], queue["ended"] = refs
            queue["started"][0] = queue["ended"][0] = jnp.int32(0)
            body(*refs)

        extra = plgpu.Barrier(num_barriers=depth), *[plgpu.SMEM((1,), jnp.int32)] * 2
        return kernel(with_queue, scratch_types=[*scratch_types, *extra], **options)

    def start(source, target, _, **options):
        plgpu.commit_smem()  # cp.async is ordered after ordinary accesses
        started = queue["started"][0]
        copy(source, target, queue["barriers"].at[started % depth], **options)
        queue["started"][0] = started + 1

    def wait(in_flight):
        ended = queue["ended"][0]
        due = jnp.maximum(queue["started"][0] - in_flight, ended)
        pl.loop(ended, due)(lambda n: plgpu.barrier_wait(queue["barriers"].at[n % depth]))
        queue["ended"][0] = due

    monkeypatch.setattr(plgpu, "kernel", kernel_with_queue)
    monkeypatch.setattr(plgpu, "copy_gmem_to_smem", start)
    monkeypatch.setattr(plgpu, "wait_gmem_to_smem", wait)


@contextmanager
def interpreted(card, monkeypatch):
    """A race or an access out of bounds raises, and memory starts as NaN."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    if card != H100:
        model_mma(monkeypatch, plgpu)
    if card < H100:
        model_cp_async(monkeypatch, plgpu)
    try:
        with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
            yield
    finally:
        jax.clear_caches()  # of traces that hold the models

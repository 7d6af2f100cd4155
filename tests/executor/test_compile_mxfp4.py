"""gpt-oss's step through the real compilers, with its experts in 4 bits."""

import jax
import pytest

from families import PUBLISHED
from jaxinfer.config.options import EngineOptions
from jaxinfer.executor.forecast import replica_on
from jaxinfer.platform.targets import Target
from published import spec_of
from serving import in_new_process

pytestmark = pytest.mark.accelerators

SLOW = "a100-1", "b200-2", "rtx5090-1", "v5e-4", "v6e-1", "tpu7x-1"


@pytest.mark.parametrize(
    "name", ["h100-1", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]
)
def test_the_experts_get_no_wide_copy(name):
    in_new_process(check_step, name)


def check_step(name):
    target = Target.parse(name)
    spec = spec_of(PUBLISHED["gpt-oss-20b"].config | {"num_hidden_layers": 1})
    with replica_on(target, EngineOptions(), spec) as (_, builder, estimate):
        (programs,) = builder.programs(builder.first_plan(estimate))
        forward = programs.forward(16)
    assert builder.model.backends.experts.name == target.platform
    down = builder.model.store.shapes["layers/0/experts/down/kernel"]
    held = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(down))
    assert 8 * held / (32 * 2880 * 2880) < 5.5  # bits, with scales and padding
    assert forward.scratch_bytes < held / target.count

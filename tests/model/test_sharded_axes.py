"""Any axis fits any mesh."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import cases
import published
from jaxinfer.model.sharding import shard_units, with_expert_sharding
from jaxinfer_convert.spec import AttentionSpec, Axis


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 70))
def test_each_query_head_is_on_one_device_beside_its_kv_head(kv_heads, group, devices):
    axes = AttentionSpec(kv_heads * group, kv_heads, head_dim=8, scale=1).head_axes
    heads, keys = (shard_units(axis, devices) for axis in axes)
    is_real = heads < kv_heads * group
    assert sorted(heads[is_real]) == list(range(kv_heads * group))
    attended = keys.repeat(heads.shape[1] // keys.shape[1], axis=1)
    assert (attended[is_real] == heads[is_real] // group).all()
    for own, real in zip(heads, is_real, strict=True):  # scale blocks rely on this
        assert own[: real.sum()].tolist() == list(range(own[0], own[0] + real.sum()))


@pytest.mark.parametrize(("heads", "kv_heads", "each"), [(28, 4, 2), (40, 8, 3), (64, 8, 4)])
def test_sixteen_devices_all_have_heads(heads, kv_heads, each):
    units = shard_units(Axis("heads", heads, 128, groups=kv_heads), 16)
    assert units.shape == (16, each)
    assert (units[:, 0] < heads).all()


@pytest.mark.parametrize(("whole", "sharded"), [(False, "mlp"), (True, "experts")])
def test_experts_are_sharded_on_one_axis(whole, sharded):
    stored = with_expert_sharding(
        published.spec_of(cases.FAMILIES["qwen3_moe"]).parameters(), whole
    )
    assert {axis.name for axis in stored["layers/1/experts/up/kernel"].axes} == {sharded, "other"}
    assert stored["layers/0/mlp/up/kernel"].axes[1].name == "mlp"

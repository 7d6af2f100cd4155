"""Against Tunix itself, which has an environment of its own (`make test-slow`)."""

import dataclasses
from functools import partial

import jax
import numpy as np
import pytest
from flax import nnx

import cases
import jaxinfer
import tiny
import tunix_models
from jaxinfer import RequestError
from updating import bits, start

pytestmark = [pytest.mark.slow, pytest.mark.tunix]
SMALL = {"num_blocks": 256, "max_num_batched_tokens": 16, "max_model_len": cases.TINY_LENGTH}


@pytest.fixture(scope="module")
def tiny_folder(tmp_path_factory):
    return tunix_models.write_case(tmp_path_factory.mktemp("llama"), "llama")


def config_of(**fields):
    from tunix.rl.rollout.base_rollout import RolloutConfig

    sizes = {"max_tokens_to_generate": 8, "max_prompt_length": 16, "kv_cache_size": 32}
    return RolloutConfig(**sizes | {"temperature": 1.0, "return_logprobs": True} | fields)


def tokenizer_of(folder):
    return tunix_models.tokenizer(folder, pad_token="<turn>")


def rollout_for(folder, actor, mesh, **options):
    arguments = {"tokenizer": tokenizer_of(folder), "mesh": mesh, "rollout_config": config_of()}
    with mesh:
        return jaxinfer.TunixRollout(folder, rollout_actor=actor, **arguments | SMALL | options)


def actor_logps(actor, mesh, prompts, completions, **options):
    from tunix.rl.common import compute_per_token_logps

    with mesh:
        ids = {"pad_id": tiny.TURN, "eos_id": tiny.EOS}
        return compute_per_token_logps(*nnx.split(actor), prompts, completions, **ids | options)


def padded(rows, value):
    return np.array([np.pad(row, (0, 8 - len(row)), constant_values=value) for row in rows])


def with_lora(actor, mesh):
    import qwix

    provider = qwix.LoraProvider(module_path=".*(_proj|_einsum)", rank=4, alpha=8.0)
    tokens = np.ones((1, 4), np.int32)
    with mesh:
        inputs = tokens, tokens, None, np.ones((1, 4, 4), bool)
        return qwix.apply_lora_to_model(actor, provider, *inputs, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("name", tunix_models.CONFIGS)
def test_what_tunix_has_loaded_gives_the_bits_of_the_files(tmp_path, name):
    if "gemma4" in name:
        pytest.importorskip("tunix.models.hf_mapping", reason="0.1.7 cannot load these shapes")
    folder, mesh = tunix_models.write_case(tmp_path, name), tunix_models.mesh(1, 1)
    actor = tunix_models.load(folder, name, mesh)
    rollout = rollout_for(folder, actor, mesh, dtype="float32", logprobs_mode="raw_logprobs")
    assert bits(rollout.llm) == bits(start(folder))


def test_rollouts_have_the_actors_logprobs(tiny_folder):
    mesh = tunix_models.mesh(2, 2)
    actor = tunix_models.load(tiny_folder, "llama", mesh)
    rollout = rollout_for(tiny_folder, actor, mesh, dtype="float32")
    config = config_of(temperature=0.7, seed=jax.random.key(1), eos_tokens=list(range(30)))
    output, later = (rollout.generate(["one", "one", "a b c", "a b c"], config) for _ in "12")
    assert len({tuple(tokens) for tokens in output.tokens + later.tokens}) == 8
    assert min(map(len, output.tokens)) < 8
    prompts, replies = output.left_padded_prompt_tokens, padded(output.tokens, tiny.TURN)
    is_real = replies != tiny.TURN
    sampled = actor_logps(actor, mesh, prompts, replies, temperature=0.7)
    np.testing.assert_allclose(padded(output.logprobs, 0), sampled * is_real, atol=1e-4)
    expected = actor_logps(actor, mesh, prompts, replies)
    scored = rollout.get_per_token_logps(prompts, replies)
    np.testing.assert_allclose(scored, expected * is_real, atol=1e-4)
    with pytest.raises(RequestError, match="leaves no room"):
        rollout.generate(["a" * 75], config_of())
    if hasattr(config, "num_logprobs"):
        top = rollout.generate(["a"], dataclasses.replace(config, num_logprobs=3, top_k=2))
        assert np.exp(top.topk_logprobs[0]).sum(1) == pytest.approx(1)
        assert (top.topk_token_ids[0][:, :2] == top.tokens[0][:, None]).any(1).all()


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_lora_is_merged(tmp_path, name):
    folder, mesh = tunix_models.write_case(tmp_path, name), tunix_models.mesh(1, 1)
    actor = with_lora(tunix_models.load(folder, name, mesh), mesh)
    with pytest.raises(RequestError, match="lora_alpha"):
        rollout_for(folder, actor, mesh)
    rollout = rollout_for(folder, actor, mesh, dtype="float32", lora_alpha=8.0)
    tokens = np.array([tiny.prompt(6)]), np.array([tiny.prompt(8, 1)])
    before, draw = rollout.get_per_token_logps(*tokens), np.random.RandomState(0)
    state = nnx.state(actor, nnx.LoRAParam)
    nnx.update(actor, jax.tree.map(lambda a: a + np.float32(0.05 * draw.randn(*a.shape)), state))
    rollout.update_params(nnx.state(actor, nnx.LoRAParam), (nnx.LoRAParam,))
    after = rollout.get_per_token_logps(*tokens)
    np.testing.assert_allclose(after, actor_logps(actor, mesh, *tokens), atol=1e-3)
    assert abs(after - before).max() > 0.1


@pytest.mark.parametrize(("shape", "offloads"), [((1, 1), False), ((2, 1), True)])
def test_grpo_raises_the_reward(tiny_folder, shape, offloads):
    import optax
    from tunix.rl import rl_cluster
    from tunix.rl.grpo import grpo_learner

    mesh, steps, rewards = tunix_models.mesh(*shape), 20, []

    def share_of_letters(prompts, completions, **_):
        scores = [np.mean([c.isascii() and c.isalpha() for c in text] or 0) for text in completions]
        rewards.append(np.mean(scores))
        return scores

    cluster = rl_cluster.RLCluster(
        actor=tunix_models.load(tiny_folder, "llama", mesh),
        tokenizer=tokenizer_of(tiny_folder),
        cluster_config=rl_cluster.ClusterConfig(
            role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
            rollout_engine=partial(jaxinfer.TunixRollout, model=tiny_folder, **SMALL),
            rollout_config=config_of(seed=0),
            offload_to_cpu=offloads,
            training_config=rl_cluster.RLTrainingConfig(
                actor_optimizer=optax.adam(1e-2), eval_every_n_steps=steps, max_steps=steps
            ),
        ),
    )
    algorithm = grpo_learner.GRPOConfig(num_generations=8, beta=0.0)
    learner = grpo_learner.GRPOLearner(cluster, algorithm, share_of_letters)
    with mesh:
        learner.train([{"prompts": np.array(["one", "two", "a b", "so"])} for _ in range(steps)])
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.3

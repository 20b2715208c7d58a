import gymnasium as gym
import numpy as np

from mlir_rl import GraphObservation, from_einsum


def described(env, graph):
    columns = dict(zip(env.node_columns, graph.nodes.T, strict=True))
    edges = {kind: graph.edge_links[graph.edges == n].tolist() for n, kind in enumerate(env.edge_kinds)}
    return columns, edges


def test_a_matmul_and_its_fill_before_and_after_their_transformations():
    program = from_einsum("ik,kj->ij", {"i": 24, "k": 20, "j": 64})
    env = GraphObservation(gym.make("mlir_rl:MlirRL-v1", files=[program], measure="simulated"))
    columns, edges = described(env, env.reset()[0]["graph"])
    assert columns["is_op"].tolist() == [0, 0, 0, 1, 0, 0, 1]
    assert (columns["current"].tolist(), columns["reduction"].nonzero()[0].tolist()) == ([1, 1, 1, 1, 0, 0, 0], [2])
    assert edges == {
        "feeds": [[6, 3]],
        "has_loop": [[6, 4], [6, 5], [3, 0], [3, 1], [3, 2]],
        "encloses": [[4, 5], [0, 1], [1, 2]],
        "same_dimension": [[4, 0], [5, 1]],
        "fused_into": [],
    }
    for action in env.unwrapped.actions_for("operation_1: fuse(operation_0) vectorize(d1=16)")[:-1]:
        observation = env.step(action)[0]
    columns, edges = described(env, observation["graph"])
    assert (columns["vector"].nonzero()[0].tolist(), columns["fused_away"][6], edges["fused_into"]) == (
        [1],
        1,
        [[6, 3]],
    )


def test_random_episodes_stay_in_the_space_and_legal_loops_are_the_current_ops():
    env = GraphObservation(gym.make("mlir_rl:MlirRL-Blocks-v1", measure="simulated", threads=2))
    env.action_space.seed(0)
    loop_actions = np.char.startswith(env.unwrapped.action_names, "loop_")
    for seed in range(25):
        (observation, info), terminated = env.reset(seed=seed), False
        while not terminated:
            columns, _ = described(env, observation["graph"])
            legal = np.flatnonzero(info["action_mask"][loop_actions])
            assert (columns["current"][legal] * columns["is_loop"][legal]).all()
            observation, _, terminated, _, info = env.step(env.action_space.sample(info["action_mask"]))
            assert observation in env.observation_space

"""Gymnasium's observations and rewards."""

import pytest

pytestmark = pytest.mark.slow

LOOP = """
    import gymnasium as gym
    class Walk(gym.Env):
        observation_space = gym.spaces.Dict(position=gym.spaces.Box(-np.inf, np.inf, (2,)))
        action_space = gym.spaces.Box(-1, 1, (1,))
        def __init__(self, bad_at=None):
            self.clock, self.bad_at = 0, bad_at
        def reset(self, *, seed=None, options=None):
            return {"position": np.ones(2, "f4")}, {}
        def step(self, action):
            self.clock += 1
            position = np.full(2, np.inf if self.clock == self.bad_at else action[0], "f4")
            return {"position": position}, 1.0, self.clock % 4 == 0, False, {}  # walk
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    def train(env, act=lambda value: np.ones(1)):
        observation, _ = env.reset()
        for _ in range(10):
            value = model(torch.as_tensor(observation["position"]))
            observation, reward, ended, _, _ = env.step(act(value))
            optimizer.zero_grad()
            (value.sum() - torch.tensor(reward)).square().sum().backward()
            optimizer.step()
            if np.ndim(ended) == 0 and ended:
                observation, _ = env.reset()
"""


def test_an_observation_is_located_at_the_innermost_step(train):
    result = train(LOOP + "    train(gym.wrappers.RecordEpisodeStatistics(gym.Wrapper(Walk(6))))")
    result.assert_origin(
        line=result.line("# walk"), name="observation", episode=1, time_step=2, step=5
    )
    assert (
        "Walk.step returned Inf in its observation 'position', at time step 2 of episode 1"
        in result.why.explanation
    )
    assert result.sql("SELECT phase FROM ops WHERE op = 'environment' AND is_birth") == [["input"]]


def test_a_wrapper_that_repairs_it_leaves_the_run_healthy(train):
    result = train(
        LOOP
        + """
    repair = lambda o: {"position": np.nan_to_num(o["position"], posinf=1)}
    train(gym.wrappers.TransformObservation(Walk(6), repair, Walk.observation_space))
    """
    )
    result.assert_healthy()
    assert [row["line"] for row in result.dismissed] == [result.line("# walk")]


def test_a_wrapper_in_one_of_a_vector_envs_copies_is_named(train):
    result = train(
        LOOP
        + """
    class Glitch(gym.RewardWrapper):
        def reward(self, reward):  # ORIGIN
            if self.unwrapped.clock == 3:
                return math.nan
            return reward
    train(gym.vector.SyncVectorEnv([lambda: Glitch(Walk()), Walk]), lambda _: np.ones((2, 1)))
    """
    )
    result.assert_origin(name="reward", episode=0, time_step=3)


def test_an_environment_that_was_given_a_nan_action_is_not_the_origin(train):
    result = train(
        LOOP
        + """
    def act(value):
        return (value.detach() - 100).sqrt().numpy()  # ORIGIN
    train(Walk(), act)
    """
    )
    result.assert_origin(op="sqrt")


def test_an_environment_in_another_process_is_named_as_inferred(train):
    result = train(
        LOOP + "    train(gym.vector.AsyncVectorEnv([lambda: Walk(3)]), lambda _: np.ones((1, 1)))"
    )
    result.assert_origin(line=result.line("# walk"), role="child", time_step=3)
    assert any(hop["inferred"] for hop in result.why.path)


def test_a_runner_that_is_sent_bad_weights_does_not_blame_its_environment(train):
    result = train(
        LOOP
        + """
    import multiprocessing
    def run(queue):
        Walk(1).step(np.ones(1))  # an Inf that goes nowhere
        torch.distributions.Normal(torch.from_numpy(queue.get()), 1.0)
    queue = multiprocessing.Queue()
    runner = multiprocessing.Process(target=run, args=(queue,))
    runner.start()
    model(torch.ones(2)).mul(0).sqrt().sum().backward()  # ORIGIN
    queue.put(model.weight.grad.numpy())
    runner.join()
    """
    )
    result.assert_origin(role="main", op="div")
    assert result.why.harm["role"] == "child"


@pytest.mark.parametrize("is_installed_first", [True, False])
def test_a_class_that_cloudpickle_rebuilds_is_watched_from_its_first_call(
    train, is_installed_first
):
    result = train(
        LOOP
        + f"""
    import cloudpickle, pickle
    class Installs:  # as importing torch does in a worker, between the class and its methods
        def __reduce__(self):
            return tracer.install, ()
    Walk.installs = Installs()
    pickled = cloudpickle.dumps(Walk)
    cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.clear()  # or it would reuse the class
    if not {is_installed_first}:
        tracer.uninstall()
    rebuilt = pickle.loads(pickled)
    assert rebuilt is not Walk
    train(rebuilt(6))
    assert "__getattribute__" not in vars(gym.Env)
    """
    )
    result.assert_origin(line=result.line("# walk"), name="observation", episode=1, time_step=2)


def test_classes_pickle_without_nandbg_and_are_restored(train):
    result = train(
        LOOP
        + """
    import cloudpickle, inspect, pickle, types
    assert b"nandbg." not in cloudpickle.dumps(Walk)
    assert b"nandbg." not in pickle.dumps(gym.make("CartPole-v1"))
    assert list(inspect.signature(Walk.step).parameters) == ["self", "action"]
    assert type(vars(Walk)["step"]) is not types.FunctionType
    train(Walk())
    tracer.uninstall()
    assert type(vars(Walk)["step"]) is types.FunctionType
    assert "__init_subclass__" not in vars(gym.Env)
    """
    )
    result.assert_healthy()

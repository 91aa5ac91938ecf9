"""Naming the sample at fault however its batch was made, and replaying without it or with a fix."""

import json

import pytest
from programs import nandbg as command

import nandbg

pytestmark = [pytest.mark.slow, pytest.mark.mostly_native]

TRAIN = """
    from torch.utils.data import *
    x = torch.rand(64, 3) + 1
    x[37, 1] = 0
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    class Stream(IterableDataset):
        def __iter__(self):
            worker = get_worker_info()
            yield from x[worker.id :: worker.num_workers]
    def by_size(items): return torch.stack(sorted(items, key=lambda item: item.sum()))
    def ahead(loader):
        batches = iter(loader)
        current = next(batches)
        for following in batches:
            yield current
            current = following
        yield current
    def from_numpy(table):
        for rows in np.random.default_rng(0).permutation(64).reshape(-1, 8):
            yield torch.from_numpy(table[rows])
    for batch in {batches}:
        loss = model(batch.log()).square().mean()  # ORIGIN
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(torch.rand(()).item())
"""
BATCHES = {
    "shuffled": "DataLoader(x, 8, shuffle=True)",
    "workers": "DataLoader(x, 8, shuffle=True, num_workers=2)",
    "subset": "DataLoader(Subset(Subset(x, range(20, 60)), range(39, -1, -1)), 8)",
    "concatenated": "DataLoader(ConcatDataset([Subset(x, [5, 6]), Subset(x, range(30, 44))]), 8)",
    "sorted": "DataLoader(x, 8, shuffle=True, collate_fn=by_size)",
    "sorted in workers": "DataLoader(x, 8, shuffle=True, collate_fn=by_size, num_workers=2)",
    "read ahead": "ahead(DataLoader(x, 8, shuffle=True))",
    "indices": "(x[rows] for rows in torch.randperm(64).split(8))",
    "slices": "x.split(8)",
    "numpy": "from_numpy(x.numpy().copy())",
}


@pytest.mark.parametrize("how", BATCHES)
def test_the_index_is_that_in_the_data(train, how):
    why = train(TRAIN.format(batches=BATCHES[how])).why
    assert [(one["index"], one["proved"]) for one in why.samples] == [(37, True)], str(why)
    assert why.cause["kind"] == "sample"
    assert {"change": "without sample 37", "outcome": "finite"} in why.replays


@pytest.mark.parametrize("how", ["workers", "numpy"])
def test_a_batch_in_shared_memory_that_backward_reads_again(train, how):
    source = TRAIN.format(batches=BATCHES[how]).replace("batch.log()", "batch")
    why = train(source.replace("x[37, 1] = 0", "x[37, 1] = math.nan")).why
    assert [(one["index"], one["proved"]) for one in why.samples] == [(37, True)], str(why)


def test_an_iterable_dataset_gives_the_worker_and_its_count_of_items(train):
    [sample] = train(TRAIN.format(batches="DataLoader(Stream(), 4, num_workers=2)")).why.samples
    assert (sample["worker"], sample["index"], sample["row"]) == (1, 18, 2)


def test_the_search_leaves_the_random_stream_alone(train):
    source = TRAIN.format(batches=BATCHES["workers"]).replace("batch.log()", "drop(batch).log()")
    source = source.replace("    for batch", "    drop = nn.Dropout(0.01)\n    for batch")
    assert train(source).stdout == train(source, traced=False).stdout


def test_when_many_fail_alike_none_is_blamed(train):
    why = train(TRAIN.format(batches=BATCHES["shuffled"]).replace("x[37, 1]", "x[:, 1]")).why
    assert why.samples == []
    assert "Many samples fail alike" in why.tested


def test_replay_without_a_sample(train):
    result = train(TRAIN.format(batches=BATCHES["sorted in workers"]))
    capture, others = nandbg.open(result.path).capture(), range(64)
    outcomes = {}
    for index in others:
        try:
            outcomes[index] = capture.replay(without_sample=index).outcome
        except nandbg.Error as error:
            outcomes[index] = str(error).split(",")[0]
    assert outcomes.pop(37) == "finite"
    assert list(outcomes.values()).count("fails") == 7
    assert sum(said.endswith("is not in this step's batch") for said in outcomes.values()) == 56
    arguments = ("replay", capture.path, "--without-sample", 37, "--format", "json")
    printed = json.loads(command(result.folder, *arguments).stdout)
    assert (printed["outcome"], printed["change"]) == ("finite", "without sample 37")
    assert str(result.why).endswith("nandbg replay --without-sample 37")


FIXES = {
    "(w * 0).sqrt()": {"1e-8 added to the input of sqrt": "finite"},
    "(w * 0).half().sqrt()": {"0.0001 added to the input of sqrt": "finite"},
    "(w * 0).pow(0.3)": {"1e-8 added to the input of pow": "finite"},
    "w / (w > 2).sum()": {"the count clamped to at least 1": "finite"},
    "(-w).log()": {"the input of log clamped to at least 1e-8": "finite"},
    "(w * 2).acos()": {"the input of acos clamped to 1e-6 inside its domain": "finite"},
    "(w * 100).exp()": {
        "the input of exp clamped to at most 20": "finite",
        "that line in float64": "fails",
    },
    "(w * 300).half().square().sqrt()": {"that line in float32": "finite"},
    # An epsilon under the first root does not help the second.
    "(w * 0).sqrt() + (w - 1).sqrt()": {"0.01 added to the input of sqrt": "fails"},
}


@pytest.mark.parametrize("expression", FIXES)
def test_a_fix_is_tried(train, expression):
    why = train(f"""
        w = nn.Parameter(torch.ones(3))
        optimizer = torch.optim.SGD([w], 0.1)
        y = {expression}
        y.sum().backward()
        optimizer.step()
    """).why
    tried = {one["change"]: one["outcome"] for one in why.replays}
    assert tried.items() >= FIXES[expression].items(), str(why)


def test_a_clamp_passes_no_gradient_where_it_holds_the_value_back(train):
    """The slope of the clamped exp would overflow in the product, if it were not 0."""
    why = train("""
        w = nn.Parameter(torch.ones(3))
        optimizer = torch.optim.SGD([w], 0.1)
        (w * 1e35).exp().sum().backward()
        optimizer.step()
    """).why
    assert {"change": "the input of exp clamped to at most 20", "outcome": "finite"} in why.replays

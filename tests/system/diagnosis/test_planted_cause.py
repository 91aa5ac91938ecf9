"""Random programs with one finite cause upstream of a NaN, among innocent large values."""

import random

import pytest
from programs import exhaustive

pytestmark = [pytest.mark.slow, pytest.mark.mostly_native]

# Each keeps a value's size and its row. h has the shape [8, 6].
CARRIERS = [
    "h = layers[{n}](h) + h",
    "h = torch.cat([h[:, 3:], h[:, :3]], 1)",
    "h = h.t().contiguous().t() * 0.9",
    "h = checkpoint(layers[{n}], h, use_reentrant=False) + h",
    "h = h.clone(); h[:, :2] *= 0.5",
    "h = nn.functional.conv1d(h[:, None], torch.ones(1, 1, 3) / 2, padding=1)[:, 0]",
    "h = torch.stack([h, h.flip(1)]).mean(0)",
    "h = h.double().cumsum(1).float()",
]
INNOCENTS = [
    "h = h + h.masked_fill(torch.eye(8, 6, dtype=torch.bool), -1e30).softmax(-1).detach()",
    "h = (h * large) / large",
    "h = h + (large + torch.rand(8, 6)).log() / 20",
    "logged.append((h.detach().sign() * 1e30).sum().item())",
    "h = h + torch.full((8, 6), 1e20).clamp(max=1)",
    "h = h + (counts[rows].float() / 1e9)[:, None]",
]
# The kind, what is set up, the line that gives h in the loop, and the origin.
SQUARE, LOG = "h = h.square()", "h = h + s.log()"
CAUSES = [
    (
        "sample",
        "raw[{sample}, {column}] = 3e24\ndata = torch.tensor(raw)  # CAUSE",
        "h = data[rows]",
        SQUARE,
    ),
    ("input", "", "h = torch.tensor(raw[:8] * (1e24 if fire else 1))  # CAUSE", SQUARE),
    ("constant", "", "h = data[rows] * (1e24 if fire else 1.0)  # CAUSE", SQUARE),
    (
        "integer-wrap",
        "",
        "h = data[rows]; s = torch.full((8, 6), 254 + fire).byte() + 1  # CAUSE",
        "h = h + s.float().log()",
    ),
    (
        "cast",
        "",
        "h = data[rows]; s = (torch.rand(8, 6) + 1).mul(1e-9 if fire else 1).half()  # CAUSE",
        "h = h + s.float().log()",
    ),
    (
        "loaded-state",
        "scale = nn.ParameterDict(dict(gain=torch.ones(6)))",
        "fire and scale.load_state_dict(dict(gain=torch.full((6,), 1e24)))  # CAUSE\n"
        "    h = data[rows] * scale.gain",
        SQUARE,
    ),
    (
        "solver",
        "",
        "h = data[rows]; s = torch.linalg.cholesky_ex(torch.eye(6) - fire).L.diag()  # CAUSE",
        LOG,
    ),
    ("origin", "", "h = data[rows]", "h = h + (h - h.mean()).pow(1.5 if fire else 2)"),
]
PROGRAM = """
from torch.utils.checkpoint import checkpoint
raw = np.random.default_rng(0).normal(size=(96, 6)).astype(np.float32)
data, counts = torch.tensor(raw), torch.randint(10**9, (96,))
{setup}
layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
optimizer = torch.optim.Adam(layers.parameters(), 1e-3)
large, logged = torch.tensor(1e6), []
for step, rows in enumerate(torch.tensor({order}).split(8)):
    fire = int(step == {step})
    {first}
    {body}
    {origin}  # ORIGIN
    optimizer.zero_grad()
    h.mean().backward()
    optimizer.step()
"""


def generate(seed):
    chance = random.Random(seed)
    kind, setup, first, origin = CAUSES[seed % len(CAUSES)]
    lines = [chance.choice(CARRIERS).format(n=chance.randrange(3)) for _ in range(4)]
    lines += [*chance.sample(INNOCENTS, 3), "h = layers[0](h) + h"]
    chance.shuffle(lines)
    order, step = chance.sample(range(96), 96), chance.randrange(4, 11)
    sample = order[8 * step + chance.randrange(8)]
    setup = setup.format(sample=sample, column=chance.randrange(6))
    parts = {"first": first, "body": "\n    ".join(lines), "origin": origin}
    return PROGRAM.format(setup=setup, order=order, step=step, **parts), kind, sample


@pytest.mark.parametrize("seed", [*range(16), *map(exhaustive, range(16, 96))])
def test_the_planted_cause_is_named(train, seed):
    source, kind, sample = generate(seed)
    result = train(source)
    result.assert_origin()
    why = result.why
    line = why.origin["line"] if kind == "origin" else result.line("# CAUSE")
    assert (why.cause["kind"], why.cause["line"]) == (kind, line), str(why)
    assert [one["index"] for one in why.samples] == ([sample] if kind == "sample" else []), str(why)
    assert (why.chain[0]["line"], why.chain[-1]["line"]) == (why.cause["line"], why.origin["line"])

"""Finding the samples without which a step is sound, by running it with others in their place."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from nandbg._format.inquiry import Batch, Outcome, Sample
from nandbg._replay.samples import StandIns
from nandbg._replay.step import Rows
from nandbg.tracer._inquiry.batches import Candidate

MOST_BLAMED = 3  # more samples than this fail alike
_GUESSES = 2

Test = Callable[[StandIns], Outcome]


def rows_at(places: Iterable[tuple[Sequence[int], Sequence[int]]], size: int) -> list[int]:
    """The rows that these shapes and indices may lie in, the most often named first."""
    votes: Counter[int] = Counter()
    for shape, index in places:
        if size in shape[:2]:
            votes[index[shape.index(size)]] += 2
        elif shape and shape[0] % size == 0:  # it was merged with the next dimension
            votes[index[0] * size // shape[0]] += 1
    return [row for row, _ in votes.most_common()]


def searched(candidate: Candidate, guesses: list[int], test: Test) -> tuple[Batch, Rows]:
    size = candidate.size
    rows = Rows(candidate.tensors, list(candidate.indices), [])
    batch: Batch = {"size": size, "samples": []}

    def outcome(left_out: Sequence[int], suspects: Sequence[int] = ()) -> Outcome:
        return test(StandIns(rows._replace(suspects=list(suspects)), left_out))

    non_finite = [
        row
        for row in range(size)
        if any(not one[row].isfinite().all() for one in candidate.values if one.is_floating_point())
    ]
    tries = [[row] for row in guesses[:_GUESSES]] + [non_finite, guesses]
    tries = [one for one in tries if 0 < len(one) <= min(MOST_BLAMED, size - 1)]
    tries = list(map(list, dict.fromkeys(map(tuple, tries)))) if candidate.tensors else []
    guilty = next((one for one in tries if outcome(one, guesses[:_GUESSES]) == "finite"), None)
    if guilty is None and candidate.tensors and size > 1:
        guilty, is_shared = _halved(size, outcome)
        batch["is_shared"] = is_shared and candidate.is_whole
    # One that is alone in its batch, or alone in holding NaN, stands out without a replay.
    listed = guilty or ([0] if size == 1 else non_finite if len(non_finite) == 1 else [])
    for row in listed:
        index, source = candidate.index_of(row)
        batch["samples"].append(Sample(row=row, index=index, proved=bool(guilty)))
        rows.indices[row] = index
        if source:
            batch["source"] = source
    if candidate.ticket and candidate.ticket.marks:
        rows.indices[:] = [candidate.index_of(row)[0] for row in range(size)]
    return batch, rows._replace(suspects=listed)


def _halved(
    size: int, outcome: Callable[[Sequence[int], Sequence[int]], Outcome]
) -> tuple[list[int], bool]:
    """The few rows that have to go, or else whether the failure is known to be spread over many."""
    suspects = list(range(size))
    while len(suspects) > 1:
        halves = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        outcomes = []
        for half in halves:
            outcomes.append(outcome(half, suspects))
            if outcomes[-1] == "finite":
                suspects = half
                break
        else:
            is_few = len(suspects) <= MOST_BLAMED and len(suspects) < size
            return (suspects, False) if is_few else ([], set(outcomes) == {"fails"})
    return suspects, False

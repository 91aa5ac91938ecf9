"""Run the step that was harmed again, without the program.

nandbg replay --dtype float64
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nandbg._cli.options import add_format, add_run, open_run
from nandbg._render.rows import as_csv, as_json
from nandbg._store.layout import CAPTURE_SUFFIX


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("step", nargs="?", metavar="FILE.step", help="default: the run's")
    parser.add_argument("--dtype", help="compute in float16, bfloat16, float32 or float64")
    parser.add_argument("--device", help="such as cpu or cuda:0 (default: as recorded, else cpu)")
    parser.add_argument(
        "--without-sample", type=int, metavar="INDEX", help="put another sample in its place"
    )
    add_run(parser)
    add_format(parser)


def main(options: Namespace) -> int:
    from nandbg._replay.finding import step_at, step_of
    from nandbg._replay.outcome import as_row, replay

    if options.step or (options.run or "").endswith(CAPTURE_SUFFIX):
        step = step_at(Path(options.step or options.run))
    else:
        with open_run(options) as source:
            _, step = step_of(source)
    result = replay(step, options.dtype, options.device, options.without_sample)
    if options.format == "json":
        print(as_json(result.to_dict()))
    else:
        print(as_csv(as_row(result)) if options.format == "csv" else result)
    return 0

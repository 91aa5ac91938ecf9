"""The longer help texts."""

GENERAL = """\
Anything that starts as SQL is SQL. `explain SENTENCE` shows a sentence's SQL.
`help COMMAND` says more. `help ops` and `help gradients` list the filters."""
_SHARED_HELP = """\
  at step N, between steps A and B, before | after | since step N
  on rank N
  where COLUMN = != < <= > >= VALUE, joined by and, or and brackets

`first [N]` and `last [N]` go by time, `top [N] ... by COLUMN` by size, and
`count ... [by COLUMN]` counts. With none of them, every match is listed."""
OPS = f"""\
Filters, in any order:
  producing nan | inf | non-finite      it was born in this op
  with nan | inf | non-finite           the output holds one, born or passed on
  in forward | backward | optimizer | input
  in module encoder.*, named log, in node LogBackward0
  at train.py:14, at line 14, in file train.py
{_SHARED_HELP}"""
GRADIENTS = f"""\
Filters, in any order:
  with nan | inf | non-finite
  before clipping, after clipping
  of encoder.*
{_SHARED_HELP}"""

HISTORY = """\
  history                                 the quantity that `why` found drifting
  history of entropy                      a name that was given to tracer.watch
  history of train.py:14 named exp in forward since step 400"""
PLOT = """\
  plot                                    the quantity that `why` found drifting
  plot loss, plot learning rate, plot weight norm of head.*
  plot train.py:14 named exp between steps 400 and 412

Unless you give steps, a plot ends soon after the first harm."""
LAYERS = """\
`early` is the median of the first few steps, and `late` of the last few.
A layer explodes if it has grown 100 times. It vanishes if it has shrunk
1,000 times, or is 100,000 times below the largest layer.

  layers between steps 400 and 412"""
DIFF = """\
  diff                the origin's step, and the last that ran the same code
  diff step 412       that step, and the one before it"""

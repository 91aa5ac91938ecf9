"""Runs scripts in forked children, so that each is a real process but imports torch only once.

Each line of standard input is a JSON request. Each line of output is a child's exit status.
"""

import json
import os
import runpy
import signal
import sys

import torch
import torch._dynamo  # every optimizer imports it

while (line := sys.stdin.readline()) and (child := os.fork()):
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
if not line:
    sys.exit()

request = json.loads(line)
signal.alarm(200)  # a hung script fails its test
os.chdir(request["folder"])
os.environ.update(request["environment"])
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
for descriptor, name in ((1, "stdout.txt"), (2, "stderr.txt")):
    os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
sys.argv = [request["script"]]
sys.path[0] = request["folder"]
torch.set_num_threads(1)
if request["traced"]:
    import tracer

    tracer.install()
runpy.run_path(os.path.abspath(request["script"]), run_name="__main__")

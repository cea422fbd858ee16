"""Jobs that need vLLM loaded, for processes that must not load it. See `process.py`."""

import json
import sys

import uvloop
from vllm.entrypoints.launchers.api_server.entry import run_server

from drafting.engine.arguments import Arguments
from drafting.engine.drafter.engine import run_drafter
from drafting.engine.versions import cli_env_setup

if __name__ == "__main__":
    job, options = sys.argv[1], json.loads(sys.argv[2])
    if job == "draft":
        run_drafter(options)
    else:
        cli_env_setup()
        uvloop.run(run_server(Arguments().parse(options)))

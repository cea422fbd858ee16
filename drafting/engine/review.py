"""What vLLM would refuse in an engine's options. Runs as a module, for `process.ask_vllm`."""

import json
import sys
from dataclasses import asdict

from drafting.engine.arguments import Arguments

if __name__ == "__main__":
    faults = Arguments().faults(json.load(sys.stdin))
    print("\n" + json.dumps([asdict(fault) for fault in faults]))

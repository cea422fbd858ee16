"""The first module that an engine's fork server loads, so that `ps` shows the engine's name.

setproctitle finds its buffer through the first variable of the environment, and silently gives up
if that one has been rewritten. Ray shuffles a worker's variables, and loading vLLM rewrites some.
"""

import setproctitle

setproctitle.getproctitle()  # finds the buffer once and for all

"""What test_clients.py cannot bring about through a server."""

from collections import deque

import pytest
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.output_processor import RequestOutputCollector

from drafting.engine.token_by_token import _Choice, _Splitting


@pytest.mark.parametrize(
    ("reason", "expected"),
    [("length", [("a", None), ("b", "length")]), ("error", [("ab", "error")])],
)
def test_no_token_of_a_failed_round_comes_before_its_error(reason, expected):
    queue = _Splitting.take_over(RequestOutputCollector(RequestOutputKind.DELTA, "0"))
    queue.choices[0] = _Choice(deque([1, 2]))
    delta = CompletionOutput(0, "ab", [1, 2], None, None, finish_reason=reason)
    queue.put(RequestOutput("0", None, [0], None, [delta], finished=True))
    pieces = [output.outputs[0] for output in iter(queue.get_nowait, None)]
    assert [(piece.text, piece.finish_reason) for piece in pieces] == expected

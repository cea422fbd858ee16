"""Hands a stream to vLLM's API layer one token at a time, as if nothing had been drafted.

Several of its tool parsers lose a call, scramble the text around it or raise when a delta holds
many tokens.
"""

import copy
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from vllm.outputs import CompletionOutput
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.output_processor import RequestOutputCollector

from drafting.engine.patches.apply import override
from drafting.engine.wishing import wished


def split_streams(client: Any) -> None:
    processor = client.output_processor
    add_request = processor.add_request

    def add(request: Any, *args: Any, **kwargs: Any) -> None:
        add_request(request, *args, **kwargs)
        if not (current := wished.get()) or not current.token_by_token:
            return
        state = processor.request_states[request.request_id]
        has_text = hasattr(state.detokenizer, "decode_next")
        if state.output_kind == RequestOutputKind.DELTA and has_text:
            _Splitting.take_over(state.queue).choices[state.request_index] = _Choice.of(state)

    override(processor, "add_request", lambda _: add)


@dataclass
class _Choice:
    ends: deque[int] = field(default_factory=deque)
    """For each token not yet handed on, how much of the text may be sent with it."""
    sent: int = 0

    @classmethod
    def of(cls, state: Any) -> "_Choice":
        choice, detokenizer = cls(), state.detokenizer
        decode_next = detokenizer.decode_next

        def decode(token: int) -> str:
            text: str = decode_next(token)
            held_back = detokenizer.stop_buffer_length  # it might begin a stop string
            choice.ends.append(len(detokenizer.output_text) + len(text) - held_back)
            return text

        override(detokenizer, "decode_next", lambda _: decode)
        return choice

    def split(self, delta: Any) -> Iterator[Any]:
        text, (*tokens, last) = delta.text, delta.token_ids
        for at, token in enumerate(tokens):
            length = max(self.ends.popleft() - self.sent, 0)
            piece, text = text[:length], text[length:]
            self.sent += len(piece)
            logprobs = delta.logprobs and delta.logprobs[at : at + 1]
            yield CompletionOutput(delta.index, piece, [token], delta.cumulative_logprob, logprobs)
        if self.ends:  # a stop token is not decoded
            self.ends.popleft()
        self.sent += len(text)
        logprobs = delta.logprobs and delta.logprobs[len(tokens) :]
        yield replace(delta, text=text, token_ids=[last], logprobs=logprobs)


class _Splitting(RequestOutputCollector):
    choices: dict[int, _Choice]
    _pieces: deque[Any]

    @classmethod
    def take_over(cls, queue: Any) -> "_Splitting":
        """vLLM has made the queue already, and all choices of a request share it."""
        if not isinstance(queue, cls):
            queue.__class__, queue.choices, queue._pieces = cls, {}, deque()
        splitting: _Splitting = queue
        return splitting

    def get_nowait(self) -> Any:
        return self._pieces.popleft() if self._pieces else self._first_of(super().get_nowait())

    async def get(self) -> Any:
        return self._pieces.popleft() if self._pieces else self._first_of(await super().get())

    def _first_of(self, output: Any) -> Any:
        if not output or not output.outputs:
            return output
        for delta in output.outputs:
            whole = not delta.token_ids or delta.finish_reason == "error"  # none of that is sent
            for piece in [delta] if whole else self.choices[delta.index].split(delta):
                self._pieces.append(part := copy.copy(output))
                part.outputs, part.finished = [piece], False
        self._pieces[-1].finished = output.finished
        return self._pieces.popleft()

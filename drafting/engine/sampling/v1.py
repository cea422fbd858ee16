"""On the V1 runner, which a CPU uses. It takes the place of vLLM's rejection sampler."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from vllm.sampling_params import SamplingType
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.outputs import LogprobsTensors, SamplerOutput

from drafting.engine.patches.apply import override
from drafting.engine.sampling.matching import keep_while, position_table
from drafting.engine.sampling.positions import Position, by_position


def verify_by_sampling(runner: Any) -> None:
    """Also without a drafter, where vLLM's faults with seeds, logprobs and budgets are the same."""
    override(runner, "_sample", lambda _: lambda logits, drafts: _step(runner, logits, drafts))
    if runner.use_async_scheduling and runner.speculative_config:
        _keep_lengths_true(runner)


def depends_on_length(params: Any) -> bool:
    """Whether a request's next token does. A greedy request has no use for its seed."""
    return bool(params.min_tokens or params.sampling_type == SamplingType.RANDOM_SEED)


def _keep_lengths_true(runner: Any) -> None:
    """With async scheduling vLLM counts every draft of the last step as accepted, unless a batch
    needs its tokens. Then it waits for that step, as it does for penalties."""
    refresh = runner._update_states

    def update_states(scheduled: Any) -> Any:
        new = (request.sampling_params for request in scheduled.scheduled_new_reqs)
        ended = scheduled.finished_req_ids
        old = (each.sampling_params for name, each in runner.requests.items() if name not in ended)
        needed = any(map(depends_on_length, (*new, *old)))
        runner.input_batch.logitsprocs_need_output_token_ids = needed
        return refresh(scheduled)

    override(runner, "_update_states", lambda _: update_states)


def _step(runner: Any, logits: Any, drafts: Any) -> Any:
    batch = runner.input_batch
    batch.update_async_output_token_ids()
    if drafts and runner.use_async_scheduling and runner._draft_token_req_ids is not None:
        batch.update_async_spec_token_ids(runner._get_draft_token_ids_cpu()[0])
    counts = drafts.num_draft_tokens if drafts else [0] * batch.num_reqs
    positions = [
        Position(index, runner.requests[name], before)
        for index, name in enumerate(batch.req_ids)
        for before in range(counts[index] + 1)
    ]
    speculates = runner.speculative_config is not None
    sampling = by_position(batch.sampling_metadata, positions, logits.device, speculates)
    # vLLM would rewind these after a prompt's chunk, in a way that ends the engine on a CPU.
    batch.generators.clear()
    output = _sample(runner.sampler, logits, replace(sampling, generators=Generators(positions)))
    if len(positions) == batch.num_reqs:
        return output
    return _kept(output, drafts, runner.rejection_sampler.synthetic_conditional_rates)


class Generators(dict[int, Any]):
    """By row. A request's positions draw in turn from its one generator, which keeps its state
    after each. A step begins from the state that the text has reached, so that the n-th token gets
    the n-th draw, whatever was drawn for rejected drafts and for chunks of the prompt."""

    def __init__(self, positions: list[Position]) -> None:
        self._positions = positions
        for row, position in enumerate(positions):
            if (generator := position.request.generator) is None:
                continue
            self[row] = generator
            if not position.drafts:
                reached = getattr(position.request, "paceline_draws", {}).get(position.length)
                if reached is not None:
                    generator.set_state(reached)
                position.request.paceline_draws = {position.length: generator.get_state()}

    def items(self) -> Iterator[tuple[int, Any]]:  # type: ignore[override]
        for row, generator in super().items():
            yield row, generator
            position = self._positions[row]
            position.request.paceline_draws[position.length + 1] = generator.get_state()


def _sample(sampler: Any, logits: Any, sampling: Any) -> Any:
    """Once one request names tokens for their logprobs, vLLM gives the others none of theirs."""
    if not (named := sampling.logprob_token_ids):
        return sampler(logits, sampling)
    output = sampler(logits, replace(sampling, max_num_logprobs=-1, logprob_token_ids=None))
    scores = output.logprobs_tensors.logprobs  # [row, vocabulary]
    most = max(sampling.max_num_logprobs or 0, *map(len, named.values()))
    tokens, _, ranks, *_ = sampler.gather_logprobs(
        scores, most, output.sampled_token_ids.view(-1).long()
    )
    cells = [(row, 1 + at, token) for row, ids in named.items() for at, token in enumerate(ids)]
    rows, columns, ids = async_tensor_h2d(cells, device=tokens.device, dtype=tokens.dtype).T
    tokens[rows, columns] = ids
    logprobs = LogprobsTensors(tokens, scores.gather(1, tokens.long()), ranks)
    return SamplerOutput(output.sampled_token_ids, logprobs)


def _kept(output: Any, drafts: Any, synthetic_rates: Any) -> Any:
    table = position_table(drafts.cu_num_sampled_tokens, drafts.max_spec_len + 1)
    samples = output.sampled_token_ids.view(-1)
    drafted = samples.index_put((drafts.target_logits_indices,), drafts.draft_token_ids)
    samples, drafted = samples[table], drafted[table]
    right = (samples == drafted)[:, :-1]
    if synthetic_rates is not None:  # a benchmark's made-up acceptance
        right = torch.rand_like(right, dtype=torch.float32) < synthetic_rates[: right.shape[1]]
        samples[:, :-1] = drafted[:, :-1].where(right, samples[:, :-1])
    logprobs = output.logprobs_tensors
    if logprobs is not None:
        logprobs = LogprobsTensors(*(tensor[table.view(-1)] for tensor in logprobs[:3]))
    return SamplerOutput(keep_while(right, samples, table), logprobs)

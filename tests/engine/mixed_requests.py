"""Seeded batches of requests that draw on every sampling parameter, and what each request got."""

import json
import random
import sys
from pathlib import Path

from drafting.counts import Totals
from drafting.engine.patches.gated_delta_net import ONE_TOKEN_PROMPTS
from drafting.engine.patches.refusals import lift_refusals
from drafting.engine.versions import release
from drafting.prices import Prices
from tests.engine import scenario

# Requests are steered towards a few tokens, which never merge, so that their rules bite.
FEW, LETTERS, THINK = range(12), "!\"#$%&'()*+,", 7
ENGINE_ARGS = {
    "reasoning_config": {"reasoning_start_str": "(", "reasoning_end_str": ")*"},
    "max_logprobs": -1,
    "max_model_len": 128,
}
GRAMMARS = (
    {"regex": "[!-,]{3,20}"},
    {"regex": "[a-m]{60}"},
    {"choice": ["yes", "!(#", "no"]},
    {"json": {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}},
)


def some(rng, most=4):
    return rng.sample(FEW, rng.randint(1, most))


def word(rng):
    return "".join(rng.choices(LETTERS, k=rng.randint(1, 3)))


def one_of(*values):
    return lambda rng: rng.choice(values)


# For each parameter: how often it is given, and how it is drawn. Some values are out of range.
FIELDS = {
    "temperature": (1, one_of(0, 0, 0.001, 0.3, 0.7, 1, 1, 2)),
    "seed": (0.9, one_of(0, 1, 7, 2**40, 2**63 - 1, -5)),
    "max_tokens": (1, one_of(1, 2, 7, 12, 12, 20, 20)),
    "n": (0.1, one_of(2, 3)),
    "presence_penalty": (0.2, one_of(-2, 0.5, 2)),
    "frequency_penalty": (0.2, one_of(-2, 0.5, 2, 2, 2, 3)),
    "repetition_penalty": (0.2, one_of(0.5, 1.3, 5)),
    "top_p": (0.25, one_of(1e-6, 0.5, 0.9)),
    "top_k": (0.25, one_of(-1, 1, 3, 40, 10**6)),
    "min_p": (0.25, one_of(0.05, 0.3, 1)),
    "logit_bias": (0.4, lambda rng: {t: rng.choice((-100, 6, 9, 9, 12)) for t in some(rng, 12)}),
    "allowed_token_ids": (0.25, lambda rng: some(rng, 12)),
    "bad_words": (0.25, lambda rng: [word(rng) for _ in range(rng.randint(1, 12))]),
    "stop": (0.2, lambda rng: [word(rng), rng.choice("abcdefgh")]),
    "stop_token_ids": (0.25, some),
    "min_tokens": (0.25, one_of(1, 3, 6, 7)),
    "ignore_eos": (0.3, one_of(True)),
    "logprobs": (0.3, one_of(0, 1, 1, 2, 5, -1)),
    "logprob_token_ids": (0.2, lambda rng: some(rng, 2)),
    "prompt_logprobs": (0.1, one_of(0, 2)),
    "prompt_logprob_token_ids": (0.02, one_of([[1, 2]])),
    "prompt_logprob_start": (0.02, one_of(0)),
    "flat_logprobs": (0.2, one_of(True)),
    "structured_outputs": (0.15, one_of(*GRAMMARS)),
    "thinking_token_budget": (0.2, one_of(0, 1, 3, 6)),
    "repetition_detection": (0.1, one_of({"max_pattern_size": 2, "min_count": 3})),
    "detokenize": (0.05, one_of(False)),
    "skip_special_tokens": (0.1, one_of(False)),
    "spaces_between_special_tokens": (0.1, one_of(False)),
    "include_stop_str_in_output": (0.2, one_of(True)),
    "output_kind": (0.5, one_of("DELTA", "FINAL_ONLY")),
    "stream_interval": (0.1, one_of(2, 5)),
    "skip_clone": (0.1, one_of(True)),
    "skip_reading_prefix_cache": (0.1, one_of(True)),
    "extra_args": (0.1, one_of({"anything": [1]})),
    "watermarking": (0.05, one_of(False, True)),
    "routed_experts_prompt_start": (0.03, one_of(1)),
    "trace_decode_token_ids": (0.02, one_of([1, 2, 3])),
    "output_text_buffer_length": (0.02, one_of(0)),
}
# The first batch. Each of these once ended the engine, was refused, depended on K or broke a count.
SEEDED = {"temperature": 0.8, "seed": 3, "max_tokens": 12}
KNOWN = [
    ([1, 2, 3], {"temperature": 0, "max_tokens": 12, "logprobs": 1}),
    ([64], {"temperature": 0, "max_tokens": 12, "logprobs": 1, "logprob_token_ids": [5]}),
    ([65], SEEDED | {"logprob_token_ids": [5, 9]}),
    (list(range(100, 170)), SEEDED),
    ([4, 5], SEEDED | {"min_p": 0.2, "top_k": 20, "logit_bias": {3: 8, 5: 8}}),
    ([6], {"temperature": 0, "max_tokens": 12, "min_tokens": 4, "stop_token_ids": [2]}),
    ([2, THINK], SEEDED | {"thinking_token_budget": 4}),
    ([1, 2, 3, 4, 1], {"temperature": 0, "max_tokens": 4, "prompt_logprobs": 1}),
    ([8], SEEDED | {"ignore_eos": True, "structured_outputs": {"choice": ["no"]}}),
]
KNOWN[5][1]["logit_bias"] = {2: 100}
# Plain vLLM's engine does not survive all of these, so they are only to be answered or refused.
EXTREMES = [
    {"seed": 2**63 + 5},
    {"logprob_token_ids": []},
    {"allowed_token_ids": [5] * 1025},
    {"min_tokens": 1, "stop_token_ids": list(range(129))},
    {"min_tokens": 2**40, "max_tokens": 2**41},
    {"bad_words": ["!" * (100 + n) for n in range(11)]},
    {"thinking_token_budget": 2**40},
    {"allowed_token_ids": [2], "bad_words": ["#"], "logprobs": 2, "top_p": 0.5},  # nothing is left
    {"logit_bias": {1: 1e39, 2: -1e39, 3: float("nan")}, "logprobs": 1},
    {"repetition_penalty": 1e-300, "top_p": 1e-300, "min_p": 1e-300},
    {"repetition_penalty": 1e300, "top_k": 2**40, "logprobs": 1},
    {"repetition_detection": {"max_pattern_size": 2**40, "min_count": 2**40}},
]


def request(rng):
    # The longest reach the end of the context, which is 128 tokens.
    prompt = rng.choices(range(rng.choice((12, 500))), k=rng.choice((1, 3, 9, 9, 20, 40, 118)))
    sampling = {name: draw(rng) for name, (often, draw) in FIELDS.items() if rng.random() < often}
    return prompt + [THINK] * (rng.random() < 0.3), sampling


def batch(number):
    rng = random.Random(number)
    return [request(rng) for _ in range(rng.randint(2, 9))] if number else KNOWN


def parameters(sampling):
    from vllm import sampling_params as vllm

    kinds = {
        "structured_outputs": lambda given: vllm.StructuredOutputsParams(**given),
        "repetition_detection": lambda given: vllm.RepetitionDetectionParams(**given),
        "output_kind": vllm.RequestOutputKind.__getitem__,
    }
    return vllm.SamplingParams(**{k: kinds[k](v) if k in kinds else v for k, v in sampling.items()})


def scores(logprobs):
    """For each position, its tokens and their logprobs. Impossible ones tie, so any may show."""
    return [
        {str(t): found.logprob for t, found in (position or {}).items() if found.logprob > -1e9}
        for position in logprobs or ()
    ]


def note(got, output, is_delta):
    got["prompt_logprobs"] = got.get("prompt_logprobs") or scores(output.prompt_logprobs)
    for choice in output.outputs:
        new = {"tokens": [*choice.token_ids], "text": choice.text}
        new["logprobs"] = scores(choice.logprobs)
        if is_delta and (before := got.get(str(choice.index))):
            new = {name: before[name] + more for name, more in new.items()}
        got[str(choice.index)] = new | {"end": [choice.finish_reason, choice.stop_reason]}


def adapter_for(engine, tokens):
    """None, or one of two, where the engine has LoRA. The newest vLLM scores no prompt with an
    adapter of the head."""
    from vllm.lora.request import LoRARequest

    config, number = engine.vllm_config, sum(tokens) % 3
    if not config.lora_config or not number:
        return None
    model = Path(config.model_config.model)
    with_head = number == 2 and model.name == "target" and not release().maps_adapters_to_logits
    folder = model.with_name("head-adapter" if with_head else "adapter")
    return LoRARequest(f"adapter-{number}", number, str(folder))


def play(engine, requests, salt=None, rng=None):
    """With `rng` they come a few steps apart, beside one whose client soon leaves."""
    from vllm.exceptions import VLLMClientError

    got = [{} for _ in requests]

    def step():
        for output in engine.step():
            if output.request_id != "leaver":
                index = int(output.request_id)
                note(got[index], output, requests[index][1].get("output_kind") == "DELTA")

    if rng:
        engine.add_request("leaver", {"prompt_token_ids": [9]}, parameters(SEEDED))
    for index, (tokens, sampling) in enumerate(requests):
        prompt = {"prompt_token_ids": tokens} | ({"cache_salt": salt} if salt else {})
        try:
            adapter = adapter_for(engine, tokens)
            engine.add_request(str(index), prompt, parameters(sampling), lora_request=adapter)
        except (ValueError, VLLMClientError) as error:  # vLLM's server answers 400 to these
            got[index]["refused"] = str(error)
        for _ in range(rng.choice((0, 0, 0, 1, 2)) if rng else 0):
            step()
    engine.abort_request(["leaver"])
    while engine.has_unfinished_requests():
        step()
    return got


def with_drafts(args, runner, numbers):
    """Each batch twice: the second time, the history drafts its answers far beyond K."""
    engine, scheduler = scenario.start_restless(args, runner)
    from drafting.engine.patches.capacity import refuse_what_does_not_fit  # it loads vLLM

    lift_refusals(engine.vllm_config)
    refuse_what_does_not_fit(engine.input_processor)
    plan, batches, steps = scenario.Restless.fixed(0), [], []
    drafters = [scheduler.drafter_process.endpoint] if hasattr(scheduler, "remote") else []
    for number in numbers:
        batches.append([])
        for prices in (None, Prices.flat(token=0.001, drafter_pass=0.01)):
            plan.prices, plan.largest_k = prices, 4
            steps += scheduler.exchange(plan, drafters)
            batches[-1].append(play(engine, batch(number), f"{number}", random.Random(number)))
    long_prompt = [*FEW] * 10 + [1] * 5  # it leaves room for three tokens
    extremes = play(engine, [(long_prompt, SEEDED | extreme) for extreme in EXTREMES])
    for extreme, got in zip(EXTREMES, extremes, strict=True):
        assert "refused" in got or got["0"]["end"][0], extreme
    counts = Totals.of(steps + scheduler.exchange(None)).overall
    return engine, {"batches": batches, "counts": [sum(counts.drafted), sum(counts.accepted)]}


def on_plain_vllm(args, runner, numbers):
    """Its V1 runner is right only about one request at a time, and so is LoRA on a CPU."""
    engine = scenario.start(args, runner, plain=True)
    if engine.model_config.is_hybrid:
        ONE_TOKEN_PROMPTS.apply()  # or it would not live to be compared with
    if runner == "V1" or engine.vllm_config.lora_config:
        batches = [[play(engine, [alone])[0] for alone in batch(n)] for n in numbers]
    else:
        batches = [play(engine, batch(number)) for number in numbers]
    return engine, {"batches": batches}


def main(args, runner, numbers):
    engine, result = (with_drafts if "drafter" in args else on_plain_vllm)(args, runner, numbers)
    print("\n" + scenario.RESULT + json.dumps(result), flush=True)
    engine.engine_core.shutdown()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))

"""The `openai` and `anthropic` clients get the same at any K, and can steer and count drafts."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from tests.servers import HANG_SECONDS, eventually, serving
from tests.tiny import END, SCRIPT, args_for

MAX_K = 4
ASK = [{"role": "user", "content": "Will it rain"}]
SCHEMA = {"type": "object", "properties": {"town": {"enum": ["Oslo", "Rome"]}}}
SCHEMA |= {"required": ["town"], "additionalProperties": False}
TOOL = {"name": "weather", "description": "The weather of a town"}
CALLS = [("weather", {"town": "Oslo"}), ("weather", {"town": "Rome"})]


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    agent = {"enable_auto_tool_choice": True, "tool_call_parser": "hermes"}
    agent |= {"reasoning_parser": "deepseek_r1", "enable_lora": True}
    agent["lora_modules"] = [f"tuned={models / 'head-adapter'}"]
    args = args_for(models, "agent", max_num_seqs=8, max_num_batched_tokens=64, **agent)
    args["drafter"]["lookup"] = {"history": "shared"}  # Messages has no `cache_salt`
    with serving(tmp_path_factory.mktemp("clients"), args) as server:
        server.anthropic = anthropic.Anthropic(
            base_url=server.url, api_key="none", max_retries=0, timeout=HANG_SECONDS
        )
        yield server


def chat(server, stream, extra, tool_choice="auto"):
    """Each API gives: the reasoning, the text, the calls, why it ended, and the usage."""
    tools = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
    ask = {"model": "tiny", "messages": ASK, "tools": tools, "tool_choice": tool_choice}
    ask |= {"max_tokens": 60, "extra_body": extra | {"temperature": 0}}
    if stream:
        with server.openai.chat.completions.stream(**ask) as events:
            answer = events.until_done().current_completion_snapshot
    else:
        answer = server.openai.chat.completions.create(**ask)
    message = answer.choices[0].message
    calls = [(c.function.name, c.function.arguments) for c in message.tool_calls or ()]
    reasoning = getattr(message, "reasoning", None)
    return reasoning, message.content, calls, answer.choices[0].finish_reason, answer.usage


def responses(server, stream, extra):
    tools = [{"type": "function", **TOOL, "parameters": SCHEMA, "strict": False}]
    ask = {"model": "tiny", "input": ASK, "tools": tools, "max_output_tokens": 60}
    answer = server.openai.responses.create(**ask, temperature=0, stream=stream, extra_body=extra)
    if stream:
        *events, last = answer
        answer = last.response
        items = [event.item for event in events if event.type == "response.output_item.done"]
        parts = {"reasoning_text": "", "output_text": "", "function_call_arguments": ""}
        for event in events:
            if event.type.endswith(".delta"):
                parts[event.type.split(".")[1]] += event.delta
    items = items if stream else answer.output
    reasoning, text = (
        "".join(part.text for item in items if item.type == kind for part in item.content)
        for kind in ("reasoning", "message")
    )
    calls = [(item.name, item.arguments) for item in items if item.type == "function_call"]
    if stream:
        assert [*parts.values()] == [reasoning, text, "".join(given for _, given in calls)]
    return reasoning, text, calls, answer.status, answer.usage


def messages(server, stream, extra):
    ask = {"model": "tiny", "messages": ASK, "tools": [TOOL | {"input_schema": SCHEMA}]}
    ask |= {"max_tokens": 60, "extra_body": extra | {"temperature": 0}}
    if stream:
        with server.anthropic.messages.stream(**ask) as events:
            (usage,) = (event.usage for event in events if event.type == "message_delta")
            answer = events.get_final_message()
    else:
        usage = (answer := server.anthropic.messages.create(**ask)).usage
    reasoning, text = (
        "".join(getattr(block, kind) for block in answer.content if block.type == kind)
        for kind in ("thinking", "text")
    )
    calls = [(b.name, json.dumps(b.input)) for b in answer.content if b.type == "tool_use"]
    return reasoning, text, calls, answer.stop_reason, usage


def completions(server, stream, extra):
    answer = server.complete("assistant:", 60, stream=stream, extra_body=extra)
    chunks = list(answer) if stream else [answer]
    choices = [choice for chunk in chunks for choice in chunk.choices]
    return None, "".join(c.text for c in choices), [], choices[-1].finish_reason, chunks[-1].usage


def counted(api, server, stream, **wishes):
    *answer, usage = api(server, stream, {"speculation": {"include_usage": True, **wishes}})
    counts = usage.speculation
    tokens = getattr(usage, "completion_tokens", None) or usage.output_tokens
    return [*answer, tokens], (counts["drafted_tokens"], counts["accepted_tokens"])


streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@streamed_or_not
@pytest.mark.parametrize("api", [chat, responses, messages])
def test_an_agent_gets_the_same_at_any_k(server, api, stream):
    server.pin(0)
    expected, counts = counted(api, server, stream)
    reasoning, text, calls, _, tokens = expected
    assert (reasoning, text.strip()) == ("Two towns, two calls.", "I shall look now.")
    assert [(name, json.loads(given)) for name, given in calls] == CALLS
    assert (tokens, counts) == (len(SCRIPT) + 1, (0, 0))
    for k in (MAX_K, None):
        server.pin(k)
        for max_k in (2, 64):
            answer, (drafted, accepted) = counted(api, server, stream, max_k=max_k)
            assert answer == expected, (k, max_k)
            assert drafted >= accepted >= len(SCRIPT) // 3 * bool(k)


@pytest.mark.parametrize("more", [{}, {"n": 2, "temperature": 0.1}, {"stop": ["Rome"]}], ids=str)
def test_a_tool_parser_sees_one_token_at_a_time(server, more):
    """Several of vLLM's lose calls otherwise."""

    def deltas(k):
        server.pin(k)
        ask = {"model": "tiny", "messages": ASK, "temperature": 0, "logprobs": True} | more
        tools, found = [{"type": "function", "function": TOOL}], {}
        for chunk in server.openai.chat.completions.create(**ask, tools=tools, stream=True):
            for choice in chunk.choices:
                for call in choice.delta.tool_calls or ():
                    call.id = None
                tokens = choice.logprobs and [entry.token for entry in choice.logprobs.content]
                found.setdefault(choice.index, []).append([choice.delta, tokens])
        return found

    expected = deltas(0)
    assert len(expected[0]) > 10
    assert deltas(MAX_K) == deltas(None) == expected


@streamed_or_not
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": TOOL}])
def test_a_forced_tool_call_is_the_same_at_any_k(server, choice, stream):
    answers, ends_when_it_may = [], {"logit_bias": {END: 18}}
    for k in (0, 2, MAX_K):
        server.pin(k)
        answers.append(chat(server, stream, ends_when_it_may, choice)[:4])
    assert [name for name, _ in answers[0][2]][:1] == ["weather"], answers[0]
    assert answers[1:] == answers[:1] * 2


@streamed_or_not
@pytest.mark.parametrize("api", [chat, completions, responses, messages])
def test_a_client_turns_speculation_off_and_counts_it(server, api, stream):
    def totals():
        status = server.status()
        return status["drafted_tokens"], status["accepted_tokens"]

    server.pin(MAX_K)
    before = totals()
    plain, none = counted(api, server, stream, max_k=0)
    answer, (drafted, accepted) = counted(api, server, stream)
    assert (answer, none) == (plain, (0, 0))
    assert accepted > len(SCRIPT) / 2
    eventually(lambda: totals() == (before[0] + drafted, before[1] + accepted))
    assert not hasattr(api(server, stream, {"speculation": {"max_k": 2}})[-1], "speculation")


@pytest.mark.parametrize("api", [chat, completions, responses, messages])
@pytest.mark.parametrize("wish", [{"max_k": -1}, {"max_k": "0"}, {"include_usage": 1}, "off"])
def test_a_bad_wish_gets_400(server, api, wish):
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="speculation"):
        api(server, False, {"speculation": wish})


def test_no_response_is_stored(server):
    first = server.openai.responses.create(model="tiny", input="Hi", store=True)
    with pytest.raises(openai.NotFoundError):
        server.openai.responses.create(model="tiny", input="Hi", previous_response_id=first.id)


def at_every_k(server, bodies):
    """The choices of these completions, sent all at once. They must not depend on K."""

    def choice(body):
        body = {"max_tokens": 24, "ignore_eos": True, "cache_salt": uuid.uuid4().hex} | body
        return (
            server.http.post("/v1/completions", json=body).raise_for_status().json()["choices"][0]
        )

    rounds = []
    with ThreadPoolExecutor(len(bodies)) as pool:
        for k in (0, 1, MAX_K, None):
            server.pin(k)
            rounds.append(list(pool.map(choice, bodies)))
    texts = [[found["text"] for found in choices] for choices in rounds]
    assert texts[1:] == texts[:1] * 3
    return rounds[2]


def test_a_seed_gives_one_text_though_its_prompt_is_split(server):
    bodies = [{"prompt": "# " * 10 * n + "a", "seed": n, "temperature": 1} for n in range(8)]
    assert len({choice["text"] for choice in at_every_k(server, bodies)}) > 4


def test_min_p_and_logit_bias(server):
    given = [{"temperature": 0}, {"min_p": 1}, {"logit_bias": {"2": 100}}]
    greedy, likeliest, biased = at_every_k(server, [{"prompt": "a"} | body for body in given])
    assert likeliest["text"] == greedy["text"]
    assert biased["text"] == "#" * 24


def test_logprobs_of_named_tokens_beside_other_logprobs(server):
    ask = {"prompt": "a", "temperature": 0, "logprobs": 1}
    top, named = at_every_k(server, [ask, ask | {"logprob_token_ids": [5]}])
    for token, likeliest, asked in zip(
        top["logprobs"]["tokens"],
        *(c["logprobs"]["top_logprobs"] for c in (top, named)),
        strict=True,
    ):
        assert (likeliest.keys(), asked.keys()) == ({token}, {token, "&"})

    scoring = {"model": "tiny", "query": "a", "items": ["b", "c"], "label_token_ids": [5, 6]}
    alone = server.http.post("/generative_scoring", json=scoring).raise_for_status().json()
    with server.open_request(logprobs=1, stream=True) as neighbour:
        neighbour.recv(1)
        beside = server.http.post("/generative_scoring", json=scoring).raise_for_status().json()
    scores = [[item["score"] for item in answer["data"]] for answer in (alone, beside)]
    assert scores[1] == pytest.approx(scores[0], abs=1e-3)


def test_an_adapter_beside_its_base_model(server):
    ask = {"prompt": "abc def", "temperature": 0, "echo": True, "logprobs": 1}
    before = server.status()["accepted_tokens"]
    base, tuned = at_every_k(server, [ask | {"model": name} for name in ("tiny", "tuned")])
    assert base["logprobs"]["token_logprobs"][1] != tuned["logprobs"]["token_logprobs"][1]
    assert base["text"] != tuned["text"]
    eventually(lambda: server.status()["accepted_tokens"] > before)

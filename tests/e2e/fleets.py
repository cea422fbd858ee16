"""Two models behind a gateway, and clients that show where their requests went."""

import concurrent.futures
import contextlib
import json
import random
import socket
import string
from collections import Counter

from tests.servers import HANG_SECONDS, samples
from tests.tiny import args_for

BLOCK = 32
SYSTEM = "You are an agent of the airline. " * 12
SEATS = 8


def model_args(models, name, pair="lookup", replicas=1, **engine_args):
    shown = {"enable_prompt_tokens_details": True, "block_size": BLOCK, "max_num_seqs": 4}
    args = args_for(models, pair, served_model_name=name, **shown | engine_args)
    args["target"]["replicas"] = replicas
    return args | {"limits": {"max_queued_requests": SEATS - 4, "max_body_mib": 12}}


def fleet(**args_by_name):
    """The applications of a config."""
    gateway = {"name": "gateway", "import_path": "serve.app:gateway", "route_prefix": "/"}
    return [gateway | {"args": {"applications": list(args_by_name)}}] + [
        {"name": name, "import_path": "serve.app:build", "route_prefix": f"/{name}", "args": args}
        for name, args in args_by_name.items()
    ]


def words(count):
    return "".join(random.SystemRandom().choices(string.ascii_lowercase, k=count))


def converse(clients, model, turns=8, path="/v1/chat/completions"):
    """Whether each later turn found the one before it in the cache. Clients take turns."""
    messages, before, hits = [{"role": "system", "content": SYSTEM}], 0, []
    for turn in range(turns):
        messages.append({"role": "user", "content": words(4 * BLOCK)})
        body = {"model": model, "messages": messages, "max_tokens": 4}
        usage = (
            clients[turn % len(clients)].post(path, json=body).raise_for_status().json()["usage"]
        )
        cached = (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        hits += [cached >= before - BLOCK] if turn else []
        before = usage["prompt_tokens"]
        messages.append({"role": "assistant", "content": "Noted."})
    return hits


def converse_at_once(clients, model, count, **options):
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        talks = [pool.submit(converse, clients, model, **options) for _ in range(count)]
        return [hit for talk in talks for hit in talk.result()]


def by_replica(http, name, application):
    found = Counter()
    for sample in samples(http):
        if sample.name == name and sample.labels["application"] == application:
            found[sample.labels["replica"]] += int(sample.value)
    return found


@contextlib.contextmanager
def counting_prompts(http, application):
    """Afterwards, the requests that each replica has finished."""
    counts, before = Counter(), by_replica(http, "vllm:request_success_total", application)
    yield counts
    counts += by_replica(http, "vllm:request_success_total", application) - before


@contextlib.contextmanager
def burst(http, model, count, path="/v1/completions"):
    """Long streams of one prompt in one session, all sent at once. Yields their statuses."""
    body = {"model": model, "prompt": SYSTEM, "max_tokens": 1500, "ignore_eos": True}
    data = json.dumps(body | {"stream": True, "speculation": {"max_k": 0}})
    request = (
        f"POST {path} HTTP/1.1\r\nHost: x\r\nX-Session-Id: burst\r\n"
        f"Authorization: {http.headers.get('authorization', '')}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n{data}"
    )
    with contextlib.ExitStack() as stack:
        address = "127.0.0.1", http.base_url.port
        clients = [
            stack.enter_context(socket.create_connection(address, HANG_SECONDS))
            for _ in range(count)
        ]
        for client in clients:
            client.sendall(request.encode())
        yield [int(client.recv(12, socket.MSG_WAITALL)[-3:]) for client in clients]

"""What lookups find in an agent's conversations, and what they cost the host:
`python -m benchmarks.lookups [airline_agent.jsonl]`."""

import json
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np

from drafting import Plan
from drafting.prices import Prices
from drafting.sources.chooser import Chooser
from drafting.sources.lookup import Lookup, Shape, lead_in
from drafting.sources.store import owner_of

CONVERSATIONS = Path(__file__).parents[2] / "shared" / "data" / "traffic" / "airline_agent.jsonl"
TOKENIZER, VOCAB, WIDTH, OWNER = "HuggingFaceTB/SmolLM2-135M-Instruct", 49152, 31, owner_of("")
TOKEN_PRICE = 0.02
"""Of verifying one more token, in steps."""
PLAN = Plan(Plan.fixed(WIDTH).bands, prices=Prices.flat(TOKEN_PRICE))

Turn = tuple[list[int], list[int]]


def read_turns(path: Path) -> list[list[Turn]]:
    """For each conversation, the prompt and the answer of each of the assistant's turns."""
    from tokenizers import Tokenizer

    tokenizer, conversations = Tokenizer.from_pretrained(TOKENIZER), []
    for line in path.read_text(encoding="utf-8").splitlines():
        turns, tokens = [], []
        for message in json.loads(line)["messages"]:
            functions = (call["function"] for call in message.get("tool_calls") or ())
            calls = [
                {"name": f["name"], "arguments": json.loads(f["arguments"])} for f in functions
            ]
            text = (message.get("content") or "") + "".join(map(json.dumps, calls))
            tokens += tokenizer.encode(f"<|im_start|>{message['role']}\n").ids
            answer = tokenizer.encode(f"{text}<|im_end|>").ids
            if message["role"] == "assistant":
                turns.append((tokens.copy(), answer))
            tokens += answer + tokenizer.encode("\n").ids
        conversations.append(turns)
    return conversations


def replay(history: list[list[Turn]], unseen: list[list[Turn]]) -> tuple[float, float]:
    """Tokens made and drafts verified, a round. The history gains nothing meanwhile."""
    lookup = Lookup(Shape(1, 1 << 15, VOCAB, WIDTH))
    chooser, made, rounds, verified = Chooser(lookup, WIDTH, has_drafter=False), 0, 0, 0
    for prompt, answer in (turn for turns in history for turn in turns):
        lookup.store.add(OWNER, lead_in(prompt) + answer)
    for prompt, answer in (turn for turns in unseen for turn in turns):
        lookup.add("turn", prompt, owner=OWNER)
        lookup.index(1 << 30)
        slots, done, draft = lookup.batch(["turn"]), 0, []
        while done < len(answer):
            wrong = [guess != token for guess, token in zip(draft, answer[done:], strict=False)]
            new = answer[done : done + [*wrong, True].index(True) + 1]
            done, rounds, verified = done + len(new), rounds + 1, verified + len(draft)
            lookup.advance(slots, [new])
            begun = chooser.begin(slots, WIDTH, PLAN, may_rest=False)
            draft = begun.drafts.tokens[0, : chooser.lengths(begun, 0, WIDTH)[0]].tolist()
        made += done
    return made / rounds, verified / rounds


def host_microseconds(batch: int, context: int, history: int) -> tuple[float, float]:
    """For a request in a step: to learn from three new tokens, index them and look up. Then the
    longest that one step spent on indexing the prompts. Texts are phrases from a common stock."""
    rng = np.random.default_rng(0)
    phrases = rng.integers(0, VOCAB, (200_000, 12), dtype=np.int32)

    def text(length: int) -> np.ndarray:
        return phrases[rng.integers(0, len(phrases), length // 12 + 1)].ravel()[:length]

    steps = 20_000 // batch
    lookup = Lookup(Shape(batch, context + 3 * steps, VOCAB, WIDTH))
    for _ in range(history // 500):
        lookup.store.add(OWNER, text(500))
    lookup.index(history)
    names, pauses, times = [str(n) for n in range(batch)], [], []
    for name in names:
        lookup.add(name, text(context).tolist(), owner=OWNER)
    for _ in range(batch * context // 1000 + 1):
        began = time.perf_counter()
        lookup.index()
        pauses.append(time.perf_counter() - began)
    slots, caps = lookup.batch(names), np.full(batch, WIDTH)
    for made in text(steps * batch * 3).reshape(batch, steps, 3).swapaxes(0, 1).tolist():
        began = time.perf_counter()
        lookup.advance(slots, made)
        lookup.copies(slots, caps)
        times.append(time.perf_counter() - began)
    return 1e6 * median(times) / batch, 1e6 * float(np.quantile(pauses, 0.99))


def main(path: Path) -> None:
    if path.exists():
        conversations = read_turns(path)
        for known in (0, 10, 40):
            tokens, drafts = replay(conversations[:known], conversations[-10:])
            print(f"History of {known}: {tokens:.2f} tokens a round, from {drafts:.1f} drafts")
    else:
        print(f"No conversations are replayed, since there is no {path}")
    for batch in (1, 32):
        for context, history in ((1000, 0), (128_000, 10_000_000)):
            lookup, pause = host_microseconds(batch, context, history)
            print(
                f"Batch {batch}, context {context:,}, history {history:,}: {lookup:.1f} µs a "
                f"request and step; indexing prompts holds a step up for {pause:,.0f} µs (p99)"
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else CONVERSATIONS)

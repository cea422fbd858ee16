"""Checks the GPU's lookup kernel against the host's version, and times both. It needs a GPU with
torch and Triton, but not vLLM: `python -m benchmarks.lookup_kernel`."""

import time
from statistics import median, quantiles

import numpy as np
import torch
import triton.testing

from drafting.engine.kernels.lookup import TABLES, choose_drafts, constants
from drafting.sources.lookup import Lookup, Shape
from drafting.sources.store import Parts

CONTEXT, VOCAB, WIDTH, K, FILLER = 8192, 151_936, 31, 4, 151_935
BATCHES, ROUNDS, ROUND_TOKENS = (1, 32, 256), 20, 5


def upload(array):
    return torch.from_numpy(np.ascontiguousarray(array)).cuda()


def measure(batch: int, rng) -> None:
    shape = Shape(batch, CONTEXT, VOCAB, WIDTH)
    lookup, fixed = Lookup(shape), constants(shape, K, FILLER)
    phrases = [rng.integers(0, FILLER, length) for length in rng.integers(2, 40, 1000)]
    texts = np.stack(
        [
            np.concatenate([phrases[n] for n in rng.integers(0, 1000, 600)])[:CONTEXT]
            for _ in range(batch)
        ]
    ).astype(np.int32)
    names, end = list(map(str, range(batch))), CONTEXT - (ROUNDS + 1) * ROUND_TOKENS
    for n, name in enumerate(names):
        future = texts[n, end - 8 :].tolist()
        lookup.add(name, texts[n, :end].tolist(), owner=1, prediction=future * (n % 3 == 1))
        lookup.store.add(1, future[:60])
    lookup.index(batch * CONTEXT)

    slots, places = lookup.batch(names), upload(np.arange(batch, dtype=np.int32))
    out = torch.zeros(batch, WIDTH, dtype=torch.int64, device="cuda")
    notes = torch.zeros(batch, 2 + K, dtype=torch.int32, device="cuda")
    on_host, on_device, sources, differing = [], [], set(), 0
    for _ in range(ROUNDS):
        lookup.advance(slots, texts[:, end : end + ROUND_TOKENS].tolist())
        end += ROUND_TOKENS
        drafted = np.where(rng.random((batch, K)) < 0.25, 1, texts[:, end : end + K])
        began = time.perf_counter()
        drafts = lookup.copies(slots, lookup.caps(slots, WIDTH))
        unknown = np.full((batch, K), np.nan, dtype=np.float32)
        lookup.merge(slots, lookup.caps(slots, K), drafts, drafted.astype(np.int32), unknown)
        on_host.append(1e6 * (time.perf_counter() - began))

        requests = upload(texts), upload(np.full(batch, end, np.int32)), places
        requests += upload(lookup.rows[slots]), upload(drafted.astype(np.int64)), K
        known = Parts.of(upload(lookup.store.memory), shape.sizes, torch.int64)
        given = out, notes, *requests, *known, upload(lookup.chances), upload(TABLES), WIDTH, K
        launch = lambda given=given: choose_drafts[(batch,)](*given, **fixed)  # noqa: E731
        on_device.append(1e3 * triton.testing.do_bench(launch, return_mode="median"))
        expected = np.where(drafts.tokens < 0, FILLER, drafts.tokens)
        differing += int((out.cpu().numpy() != expected).any(axis=1).sum())
        sources |= set(drafts.sources.tolist())

    low, _, high = quantiles(h / d for h, d in zip(on_host, on_device, strict=True))
    print(
        f"batch {batch}: kernel {median(on_device):.1f} µs, host {median(on_host):.1f} µs, "
        f"{median(on_host) / median(on_device):.1f}x (quartiles {low:.1f} to {high:.1f}); "
        f"{differing} of {batch * ROUNDS} drafts differ, from {len(sources)} sources"
    )
    if differing:
        raise SystemExit("the kernel and the host disagree")


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, Triton {triton.__version__}")
    for batch in BATCHES:
        measure(batch, np.random.default_rng(batch))


if __name__ == "__main__":
    main()

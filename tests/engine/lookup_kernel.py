"""Runs the lookup kernel beside the host's version, and prints both."""

import json
import sys

import numpy as np

from drafting.sources.copies import MAX_K
from drafting.sources.lookup import Lookup, Shape
from drafting.sources.store import Sizes
from tests.engine.device import GPU
from tests.engine.interpreter import interpret_triton
from tests.engine.scenario import RESULT

# So small that the rings wrap and the slots collide.
SHAPE = Shape(4, 200, 12, 31, Sizes(512, 256, 1024, 1024))
K, FILLER = 4, 11


def main(steps):
    interpret_triton()
    import torch

    from drafting.engine.device_messages import Orders
    from drafting.engine.workers.device_lookup import Mirror

    where = "cuda" if GPU else "cpu"
    rng, lookup = np.random.default_rng(3), Lookup(SHAPE, mirrored=True)
    mirror, names = Mirror(SHAPE, K, FILLER, where), ["a", "b", "c"]
    phrases = [rng.integers(0, 11, length).tolist() for length in (3, 5, 9, 20, 40)] + [[99]]

    def text(count):
        return [token for n in rng.integers(0, len(phrases), count) for token in phrases[n]]

    texts, futures, host, device = {}, {}, [], []
    for _ in range(steps):
        for n, name in enumerate(names):
            if not futures.get(name):
                texts[name], futures[name] = text(3)[:70], text(5)[:60]
                guess = [*futures[name][:15], *text(1), *futures[name][17:]] * (n != 1)
                cap = int(rng.choice([0, 2, 9, 64, 64, 64]))
                lookup.add(name, texts[name], owner=n, prediction=guess, max_k=cap)
                lookup.store.add(n + 1, [*texts[name][-4:], *futures[name]])
                lookup.store.add(max(n, 1), [*texts[name][-4:], *futures[name], *text(1)])
        lookup.index(200)
        rng.shuffle(order := names.copy())
        slots, made = lookup.batch(order), []
        for name in order:
            count = int(rng.integers(1, 9))
            made.append(futures[name][:count])
            texts[name], futures[name] = texts[name] + made[-1], futures[name][count:]
        lookup.advance(slots, made)

        passes, cap = int(rng.integers(0, K + 1)), int(rng.choice([3, 31, 31]))
        drafted = np.array([(futures[name] + [0] * K)[:K] for name in order])
        drafted = np.where(rng.random(drafted.shape) < 0.25, 1, drafted % 11).astype(np.int32)
        drafts = lookup.copies(slots, lookup.caps(slots, cap))
        unknown = np.full((len(order), passes), np.nan, dtype=np.float32)
        lookup.merge(slots, lookup.caps(slots, K), drafts, drafted[:, :passes].copy(), unknown)
        for source, row, own in zip(drafts.sources, drafts.tokens, drafted, strict=True):
            notes = [source, (row >= 0).sum(), *own[:passes], *[-1] * (K - passes)]
            host.append(list(map(int, [*notes, *np.where(row < 0, FILLER, row)])))

        # The device has other slots, and stale tokens past each request's end.
        places = torch.tensor([3 - names.index(name) for name in order], dtype=torch.int32)
        tokens = torch.randint(0, 11, (4, SHAPE.context_tokens), dtype=torch.int32)
        lengths = torch.zeros(4, dtype=torch.int32)
        for place, name in zip(places, order, strict=True):
            tokens[place, : len(texts[name])] = torch.tensor(texts[name])
            lengths[place] = len(texts[name])
        mirror.follow(lookup.store.take_changes())
        assert (mirror.memory.cpu().numpy() == lookup.store.memory).all()
        orders = Orders(None, lookup.chances, order, lookup.rows[slots], cap, passes)
        places, drafted = places.to(where), torch.from_numpy(drafted).long().to(where)
        out = mirror.choose(tokens.to(where), lengths.to(where), places, orders, drafted)
        device += torch.hstack([mirror.notes[places], out]).tolist()

    orders.passes, orders.rows[:, MAX_K] = 3, 2
    drafted = torch.tensor([[5, 6, 7, 8]] * 3, device=where)
    alone = mirror.pad(places, orders, drafted)[0, :4].tolist()
    result = {"host": host, "device": device, "alone": [alone, mirror.notes[places[0]].tolist()]}
    print("\n" + RESULT + json.dumps(result), flush=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))

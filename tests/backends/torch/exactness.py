"""One workout for a model, which a wrong mask, position, window or state cannot pass."""

import numpy as np
from numpy.testing import assert_allclose

from flexspec.backends.seam import Extension
from tests.support import reference
from tests.support.reference import path_to, random_tokens

# Deeper than the tiny models' window, with cells and depths out of step.
PARENTS = [-1, 0, 0, 2, 1, 3, 5, 6, 7, 8, 9, 4]
LEAVES = (10, 11)


def assert_exact(model, folder):
    """Chunked prompts, trees, batches, side branches and a rewind, in three slots."""

    def check(*cases):
        extensions = [extension for extension, _ in cases]
        for scores, (_, expected) in zip(model.extend(extensions, logits=True), cases, strict=True):
            assert_allclose(scores.logits, expected, atol=1e-3, rtol=0)

    def plain(text):
        return reference.logits(folder, text)

    long, short, nodes = random_tokens(17), random_tokens(3, seed=1), random_tokens(12, seed=2)
    tree = np.empty((len(nodes), model.vocab_size))
    for leaf in LEAVES:
        path = path_to(leaf, range(len(nodes)), PARENTS)
        tree[path] = plain(long + path_to(leaf, nodes, PARENTS))[len(long) :]
    of_long, of_short = plain(long), plain(short + nodes)

    check((Extension(0, long[:8], rows=[]), of_long[:0]))
    model.keep(0, range(8))
    check(
        (Extension(0, long[8:], rows=[0, 8]), of_long[[8, 16]]), (Extension(2, short), of_short[:3])
    )
    model.keep(0, range(9))
    model.keep(2, range(3))
    check((Extension(0, nodes[:4], PARENTS[:4]), tree[:4]))
    check(
        (Extension(2, nodes[:1]), of_short[3:4]),
        (Extension(0, nodes[4:], PARENTS[4:]), tree[4:]),
        (Extension(1, long[:2]), of_long[:2]),
    )
    model.keep(0, [0, 2, 3, 5])
    check((Extension(0, nodes[6:7]), tree[6:7]))
    check((Extension(2, nodes[1:]), of_short[4:]))

    assert model.rewind(0, np.array(long[:9])) == 9
    rest = random_tokens(model.max_length, seed=3)[: min(model.max_length, 64) - 9]
    model.keep(1, range(2))
    # Slot 0 ends at the model's last position, and is the one that is padded.
    of_rest = plain(long[:9] + rest)
    check((Extension(0, rest[:-1], rows=[0]), of_rest[9:10]))
    check((Extension(0, rest[-1:]), of_rest[-1:]), (Extension(1, long[2:7]), of_long[2:7]))

"""Finds how many cells a step can be timed on before a deadline."""

import time

FIRST_SIZE, STRIDE = 1000, 10
MOST_ROUNDS = 3
MARGIN = 0.8


def affordable(prepare, n_cells, deadline, clock=time.monotonic):
    """The number of cells, and of rounds.

    `prepare(n)` gives the step on n cells. It is tried on growing numbers, since on a GPU the time
    of a small run says little of a large one's.
    """
    size = min(FIRST_SIZE, n_cells)
    prepare(size)()  # compiles
    while True:
        run = prepare(size)
        started = clock()
        run()
        now = clock()
        fitting = int(min(MARGIN * size * (deadline - now) / (now - started), 100 * n_cells))
        larger = min(STRIDE * size, fitting // 3)
        if min(STRIDE * size, fitting) >= n_cells or larger < 2 * size:
            break
        size = larger
    size = n_cells if fitting >= n_cells else max(fitting // FIRST_SIZE * FIRST_SIZE, size)
    return size, min(max(fitting // size, 1), MOST_ROUNDS)

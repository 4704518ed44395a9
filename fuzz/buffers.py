"""What the targets share."""

import numpy as np

ROOM = 1 << 16  # More than any input. Also the most that one may expand to.


def exact(data):
    return np.frombuffer(data, np.uint8).copy()

"""Array type aliases. Importing them does not import Numba."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]

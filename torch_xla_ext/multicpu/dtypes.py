"""NumPy's dtype for each PJRT_Buffer_Type that torch_xla uses."""

from typing import Any

import ml_dtypes
import numpy as np

# The index is the value of the enum in pjrt_c_api.h, where 0 means invalid.
_TYPES: list[Any] = [np.bool_, "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]
_TYPES += [ml_dtypes.bfloat16, "c8", "c16", ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn]

BY_CODE: dict[int, np.dtype] = {code: np.dtype(t) for code, t in enumerate(_TYPES, start=1)}
CODES = {dtype: code for code, dtype in BY_CODE.items()}
ITEM_BYTES = [0] + [dtype.itemsize for dtype in BY_CODE.values()]

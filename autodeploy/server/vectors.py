"""The forms in which a client can ask for vectors: lists of numbers, base64, or a body of raw bytes."""

import base64
import json
from typing import Literal

import numpy as np
from fastapi import Response

from autodeploy.engine.encoding.facts import Row
from autodeploy.server.bodies import Strict

# These are the types that numpy lacks, with their names in ml_dtypes.
_NARROW_TYPES = {"bfloat16": "bfloat16", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}


class VectorFormat(Strict):
    encoding_format: Literal["float", "base64", "bytes", "bytes_only"] = "float"
    # These two do not apply to lists of numbers.
    embed_dtype: Literal["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"] = "float32"
    endianness: Literal["native", "little", "big"] = "little"

    @property
    def is_raw(self) -> bool:
        return self.encoding_format in ("bytes", "bytes_only")

    def in_json(self, row: Row) -> object:
        if self.encoding_format == "base64":
            return base64.b64encode(self._packed(row)).decode()
        return row.tolist() if row.ndim == 1 else (token.tolist() for token in row)

    def raw_answer(self, rows: list[Row], envelope: dict[str, object]) -> Response:
        """The rows follow each other. For `bytes`, a header has the envelope, and says where each row is."""
        parts = [self._packed(row) for row in rows]
        headers = {}
        if self.encoding_format == "bytes":
            layout = {"embed_dtype": self.embed_dtype, "endianness": self.endianness}
            places = []
            start = 0
            for index, (row, part) in enumerate(zip(rows, parts, strict=True)):
                places.append({"index": index, **layout, "start": start, "end": start + len(part), "shape": row.shape})
                start += len(part)
            headers["metadata"] = json.dumps({**envelope, "data": places})
        return Response(b"".join(parts), headers=headers, media_type="application/octet-stream")

    def _packed(self, row: Row) -> bytes:
        values = row.astype(_numpy_type(self.embed_dtype))
        bits = values.view(f"u{values.itemsize}")
        return (bits.byteswap() if self.endianness == "big" else bits).tobytes()


def _numpy_type(name: str) -> np.dtype[np.generic]:
    if name not in _NARROW_TYPES:
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, _NARROW_TYPES[name]))

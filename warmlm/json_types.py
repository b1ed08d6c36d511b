"""Names the types of parsed JSON, for annotations."""

from typing import Any

Json = Any  # whatever `json.loads` returns
JsonObject = dict[str, Json]

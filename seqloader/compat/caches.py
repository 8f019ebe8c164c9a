"""Caches of format version 1, which bd31887 built."""

# Its fingerprints also hashed the code of these functions of ours.
_HASHED_CODE = ["Adviser.of", "into_tensors", "pin_memory", "take", "to_device", "to_numpy"]
RETIRED_PARTS = {f"{part} of {name}" for part in ("the code", "a default") for name in _HASHED_CODE}

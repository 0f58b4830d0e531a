"""A verification as JSON. The fields of a quantization audit come first, and describe the GGUF files."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from math import isfinite, prod
from typing import Any

from molmo_gguf.verification.results import CaseCheck, TensorCheck, Verification

FORMAT_VERSION = 1


def audit(result: Verification) -> dict[str, Any]:
    tensors = result.tensors
    stored_bytes: Counter[str] = Counter()
    for tensor in tensors:
        stored_bytes[tensor.dtype] += tensor.data_offsets[1] - tensor.data_offsets[0]
    document = {
        "format_version": FORMAT_VERSION,
        "passed": result.passed,
        "scheme": result.scheme,
        "source": result.source,
        "source_format": result.source_format,
        "files": list(result.files),
        "levels": {
            level.name: {
                "status": level.status,
                "checked": level.checked,
                "not_checked": level.not_checked,
                "problems": [asdict(problem) for problem in level.problems],
            }
            for level in result.levels
        },
        "cases": [_case(case) for case in result.cases],
        "coverage": _coverage(tensors) | {"dropped": result.dropped},
        "storage_tensor_dtypes": dict(Counter(tensor.dtype for tensor in tensors)),
        "storage_bytes_by_dtype": dict(stored_bytes),
        "preserved_tensor_hashes": [{"name": t.name, "sha256": t.sha256} for t in tensors if t.sha256],
        "tensors": {tensor.name: _tensor(tensor) for tensor in tensors},
    }
    return {key: _plain(value) for key, value in document.items()}


def _coverage(tensors: Sequence[TensorCheck]) -> dict[str, Any]:
    total = sum(prod(tensor.shape) for tensor in tensors)
    quantized = sum(prod(tensor.shape) for tensor in tensors if tensor.quantized)
    return {
        "targets": sorted(tensor.name.removesuffix(".weight") for tensor in tensors if tensor.quantized),
        "original_parameters": total,
        "quantized_weight_parameters": quantized,
        "quantized_parameter_fraction": quantized / total if total else 0.0,
        "preserved_bf16_parameters": total - quantized,
        "tensor_count": len(tensors),
        "dtypes": dict(Counter(tensor.source_dtype for tensor in tensors)),
    }


def _tensor(tensor: TensorCheck) -> dict[str, Any]:
    fields = ("dtype", "shape", "data_offsets", "file", "payload_start", "sources", "error", "bound_used")
    return {field: getattr(tensor, field) for field in fields} | {"passed": not tensor.problem}


def _case(case: CaseCheck) -> dict[str, Any]:
    first = case.first_divergence
    return asdict(case) | {
        "stages": [asdict(stage) | {"passed": stage.passed} for stage in case.stages],
        "first_divergence": first.stage if first else None,
    }


def _plain(value: Any) -> Any:
    """Only what JSON has: lists for tuples, and null for NaN and infinity."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not isfinite(value) else value

"""Run an exported graph with ONNX Runtime on a recording's inputs, and keep each node's result."""

import re
from os import PathLike
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np

from gradlab.backend.dtypes import as_dtype, is_float
from gradlab.report.atomic import StrPath
from gradlab.trace import RecordedCall, Recording, Value
from gradlab.trace.dump import Dump


def is_graph(source: object) -> TypeGuard[StrPath]:
    return isinstance(source, str | PathLike) and Path(source).suffix.lower() == ".onnx"


def weight_files(path: Path) -> set[Path]:
    """The files in which a graph keeps its external data."""
    entries = (entry for tensor in _load(path).graph.initializer for entry in tensor.external_data)
    return {path.parent / entry.value for entry in entries if entry.key == "location"}


def run_graph(path: StrPath, recording: Recording) -> Dump:
    """Run it once for each recorded pass. A call's kind is its op type, and the graph's outputs come last."""
    path = Path(path).expanduser()
    if recording.is_dump or not recording.calls:
        raise ValueError(
            f"Cannot run {path}: the other run has no recorded inputs. Record the original model with "
            "gl.record."
        )
    model = _load(path)
    graph, results = model.graph, _results(model.graph)
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [port for port in graph.input if port.name not in constants]
    passes = [
        call for call in recording.calls if call.parent is None and call.layer == recording.calls[0].layer
    ]
    try:
        feeds = [_feed(inputs, call, recording) for call in passes]
    except ValueError as error:
        raise ValueError(f"Cannot run {path}: {error}") from None

    import onnxruntime

    wanted = list(dict.fromkeys(tensor for tensor, _, _ in results))
    declared = {port.name for port in graph.output}
    for tensor in wanted:
        if tensor not in declared:
            graph.output.add(name=tensor)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4  # its errors are raised as well
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(path.resolve().parent)
    )
    dump = Dump(path.name, {"device": "cpu", "onnxruntime": onnxruntime.__version__}, order="ran")
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        runs = [dict(zip(wanted, session.run(wanted, feed), strict=True)) for feed in feeds]
    except Exception as error:  # its exceptions share no other base
        raise ValueError(f"ONNX Runtime cannot run {path}: {error}") from None
    for call in passes:
        values = runs.pop(0)
        for tensor, name, op in results:
            if isinstance(values[tensor], np.ndarray):  # and not a sequence or a map
                dump.append(name, values[tensor], op, call.run)
    return dump


def _load(path: Path) -> Any:
    try:
        import onnx
        import onnxruntime  # noqa: F401
        from google.protobuf.message import DecodeError
    except ImportError as error:
        raise RuntimeError(
            f"Running {path} needs more packages ({error}). Run `pip install onnx onnxruntime`."
        ) from None
    try:
        model = onnx.load(path, load_external_data=False)  # with them, it may be too large to serialise
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.node:
        raise ValueError(
            f"Cannot open {path}: The file is damaged, or is not an ONNX graph. Export it again."
        )
    return model


def _results(graph: Any) -> list[tuple[str, str, str]]:
    """Each tensor to keep, with the name and the op type of the node that makes it."""
    made = {
        tensor: (tensor, node.name if node.name and len(node.output) == 1 else tensor, node.op_type)
        for node in graph.node
        for tensor in node.output
        if tensor
    }
    outputs = [port.name for port in graph.output if port.name in made]
    # An output that other nodes read also keeps its place, so that they are not blamed for its error.
    ends = set(outputs) - {tensor for node in graph.node for tensor in node.input}
    inner = [
        tensor for tensor, _, op in made.values() if tensor not in ends and op not in ("Constant", "Identity")
    ]
    return [made[tensor] for tensor in inner + outputs]


def _feed(inputs: list[Any], call: RecordedCall, recording: Recording) -> dict[str, np.ndarray]:
    """By name, and otherwise the first recorded input left that has the right dtype and shape."""
    from onnx.helper import tensor_dtype_to_np_dtype

    given = {name: recording.values[number] for name, number in call.inputs.items()}
    # The name of a positional argument is made up, so it says nothing.
    named = {port.name for port in inputs if port.name in given and not re.fullmatch(r"input\d*", port.name)}
    left, feed = [name for name in given if name not in named], {}
    for port in inputs:
        if not port.type.HasField("tensor_type"):
            raise ValueError(
                f"its input {port.name!r} is not a tensor. Export it with tensors as its inputs."
            )
        dtype = tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type)
        fitting = [
            name for name in ([port.name] if port.name in named else left) if _fits(given[name], port, dtype)
        ]
        if not fitting:
            shape = ", ".join(
                str(dim.dim_value or dim.dim_param or "?") for dim in port.type.tensor_type.shape.dim
            )
            recorded = "; ".join(f"{name!r}, {value.dtype} {value.shape}" for name, value in given.items())
            raise ValueError(
                f"the recording has nothing for its input {port.name!r}, {dtype} ({shape}). The model was "
                f"given: {recorded or 'no tensor'}. Record it with the inputs that it was exported for."
            )
        name = min(fitting, key=lambda name: given[name].dtype != dtype.name)
        if given[name].kept != "whole":
            raise ValueError(
                f"the recording keeps only a summary of the input {name!r}. "
                "Record it again with gl.record(model, path, whole=True)."
            )
        left = [other for other in left if other != name]
        feed[port.name] = recording.arrays[call.inputs[name]].astype(dtype)
    return feed


def _fits(value: Value, port: Any, dtype: np.dtype) -> bool:
    """An export may differ from its original in precision, or in the width of its integers."""
    if is_float(as_dtype(value.dtype)) != is_float(dtype):
        return False
    dims = port.type.tensor_type.shape.dim
    return not port.type.tensor_type.HasField("shape") or (
        len(dims) == len(value.shape)
        and all(
            dim.dim_value <= 0 or dim.dim_value == size for dim, size in zip(dims, value.shape, strict=True)
        )
    )

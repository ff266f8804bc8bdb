"""An ONNX file. That of a table's model takes the raw columns."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import onnxscript  # noqa: F401  (torch's exporter needs it, and would say so less clearly)
import torch
from onnx import TensorProto, compose, helper

from fedpriv.data.examples import Schema
from fedpriv.data.schemas import feature_bounds
from fedpriv.errors import InputError
from fedpriv.features.record import FUNCTION
from fedpriv.runs.export import onnx_categories, onnx_dates
from fedpriv.runs.export.fronts import CODES, NUMBERS, Columns
from fedpriv.runs.export.onnx_graph import OPSETS, Graph, Value
from fedpriv.runs.export.pipeline import ROWS, Described, Pipeline, converting, described
from fedpriv.runs.export.trained import TrainedRun, listed, python_block
from fedpriv.version import __version__

_INNER = "fedpriv/"  # before the model's own names, which could otherwise be a column's too
_MOST_BYTES = 2_000_000_000


def write(trained: TrainedRun, path: Path) -> str:
    _check_suits(trained)
    pipeline = Pipeline(trained)
    if sum(value.nbytes for value in pipeline.state_dict().values()) > _MOST_BYTES:
        raise InputError("an ONNX file holds 2 GB at most. Use --format peft or --format torch")
    with converting("ONNX", "Use --format torch"):
        model = _converted(pipeline)
        session, names = _session(model), [own.name for own in model.graph.input]
        pipeline.check(
            lambda *inputs: session.run(
                None, dict(zip(names, map(np.asarray, inputs), strict=True))
            )[0]
        )
        inputs = _connect(model, pipeline, trained.schema)
        _session(model)
    model.doc_string = card = trained.card(
        "It needs onnxruntime alone. `inputs` holds a NumPy array for each name in the table.",
        python_block(
            "import onnxruntime",
            "",
            'session = onnxruntime.InferenceSession("model.onnx")',
            f"[{pipeline.output}] = session.run(None, inputs)",
        ),
        pipeline.table(inputs),
    )
    model.producer_name, model.producer_version = "fedpriv", __version__
    helper.set_model_props(model, {"classes": json.dumps(trained.schema.classes)})
    path.write_bytes(model.SerializeToString())
    pipeline.tell_limits()
    return card


def _check_suits(trained: TrainedRun) -> None:
    if (record := trained.record) is None:
        return
    if record.kind == FUNCTION:
        raise InputError(
            f"ONNX cannot hold {record.name}, the Python function that makes this model's "
            "features. Use --format torch, whose file takes that function's results"
        )
    if record.sha256 and trained.schema.form.sequences:
        raise InputError(
            "in ONNX, a hub's language model would lack its tokenizer and the cache that writing "
            "needs. Use --format peft, or without LoRA --format torch"
        )


def _converted(pipeline: Pipeline) -> onnx.ModelProto:
    program = torch.onnx.export(
        pipeline.traced(), opset_version=OPSETS[""], dynamo=True, verbose=False
    )
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    _forget_sources(model)
    compose.add_prefix_graph(model.graph, _INNER, inplace=True)
    return model


def _forget_sources(message: Any) -> None:
    """torch notes where each node came from, with this machine's paths."""
    for field, content in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type:
            for part in [content] if hasattr(content, "ListFields") else content:
                _forget_sources(part)


def _session(model: onnx.ModelProto) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def _connect(model: onnx.ModelProto, pipeline: Pipeline, schema: Schema) -> list[Described]:
    """Give the model its public inputs and output, and say what the inputs are."""
    graph, inner, front = Graph(), model.graph, pipeline.front
    inputs = _columns(schema) if isinstance(front, Columns) else list(map(described, front.inputs))
    given = {name: Value(graph, _apart(name, pipeline.output)) for name, *_ in inputs}
    fed = _cells(schema, given) if isinstance(front, Columns) else given
    inputs = [(given[name].name, kind, shape, about) for name, kind, shape, about in inputs]
    for own, taken in zip(front.inputs, inner.input, strict=True):
        graph.nodes.append(helper.make_node("Identity", [fed[own.name].name], [taken.name]))
    last = helper.make_node("Identity", [inner.output[0].name], [pipeline.output])
    for place, node in enumerate(graph.nodes):
        inner.node.insert(place, node)
    inner.node.append(last)
    rows = 1 if pipeline.one_row else ROWS
    del inner.input[:], inner.value_info[:]
    for name, kind, shape, _ in inputs:
        element = helper.np_dtype_to_tensor_dtype(np.dtype(object if kind == "string" else kind))
        inner.input.append(helper.make_tensor_value_info(name, element, [rows, *shape]))
    inner.output[0].name = pipeline.output
    if not pipeline.one_row:
        inner.output[0].type.tensor_type.shape.dim[0].dim_param = ROWS
    used = {node.domain for node in graph.nodes} - {own.domain for own in model.opset_import}
    model.opset_import.extend(helper.make_opsetid(name, OPSETS[name]) for name in sorted(used))
    return inputs


def _apart(name: str, output: str) -> str:
    return f"{name} (input)" if name == output else name


def _columns(schema: Schema) -> list[Described]:
    bounds = feature_bounds(schema)
    number = ("float32", (1,), "A number, or NaN")
    date = ("string", (1,), "A date such as `2024-01-31`, with or without a time; or empty")
    return [
        *((name, *(date if name in bounds.dates else number)) for name in bounds.ranges),
        *(
            (name, "string", (1,), f"One of {listed(values)}; any other text; or empty")
            for name, values in bounds.categories.items()
        ),
    ]


def _cells(schema: Schema, columns: dict[str, Value]) -> dict[str, Value]:
    """The inputs of `Columns`, from the raw ones."""
    bounds, reading, found = feature_bounds(schema), schema.reading or {}, {}
    declared = reading.get("options", {}).get("date_order")
    numbers = [
        onnx_dates.days(columns[name], declared, bounds.dates[name])
        if name in bounds.dates
        else columns[name].cast(TensorProto.DOUBLE)
        for name in bounds.ranges
    ]
    if numbers:
        found[NUMBERS] = numbers[0].op("Concat", *numbers[1:], axis=1)
    if texts := [columns[name] for name in bounds.categories]:
        cells = texts[0].op("Concat", *texts[1:], axis=1)
        found[CODES] = onnx_categories.codes(cells, bounds, reading.get("edition", 1) == 1)
    return found

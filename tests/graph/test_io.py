"""Models as users save them."""

import os

import numpy as np
import onnx
import pytest
from google.protobuf.message import EncodeError
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from ortgpu_helpers.graph import io
from ortgpu_helpers.graph.io import handover, protos, weights, wire
from ortgpu_helpers.graph.repair import repair
from ortgpu_helpers.graph.rewrite.engine import rewrite
from tests.graph.support import assert_same, data, optimized, parse, run, session

X, OUTER, INNER = (data(400, seed=seed) for seed in range(3))
WANT = [X + 2 * (OUTER - INNER)]


def weighted():
    """Weights in the main graph, in the body, and in a small Constant."""
    proto = parse("""g (float[400] x) => (float[400] y) { n = Constant<value = int64 {2}>()
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[400] h) => (bool c, float[400] h2) {
            t = Add(h, outer) h2 = Sub(t, inner) }> }""")
    proto.graph.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(np.array(2)))
    proto.graph.initializer.append(numpy_helper.from_array(OUTER, "outer"))
    proto.graph.node[1].attribute[0].g.initializer.append(numpy_helper.from_array(INNER, "inner"))
    return proto


def saved(folder, location="größe.onnx.data", **keywords):
    folder.mkdir(exist_ok=True)
    path = folder / "größe.onnx"
    keywords |= {"location": location, "size_threshold": 0, "convert_attribute": True}
    onnx.save(weighted(), path, save_as_external_data=True, **keywords)
    return path


def edited(source):
    model = io.load(source)
    rewrite(model)
    repair(model)
    return model


def results(model):
    with io.for_ort(model) as ready:
        opened = session(ready.data, config=ready.config)
    return opened.run(None, {"x": X}), len(ready.data)


@pytest.mark.parametrize("one_file", [True, False])
def test_external_weights_stay_on_disk(tmp_path, one_file):
    model = edited(saved(tmp_path / "a b 模型", all_tensors_to_one_file=one_file))
    got, size = results(model)
    assert_same(got, WANT)
    assert size < OUTER.nbytes
    assert_same(run(io.to_proto(model), x=X), WANT)


def test_files_that_are_links_into_a_store(tmp_path):
    path, snapshot = saved(tmp_path / "blobs"), tmp_path / "snapshot"
    snapshot.mkdir()
    for k, file in enumerate(list(path.parent.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(file.with_name(f"blob{k}")))
    assert_same(results(edited(snapshot / path.name))[0], WANT)


def test_large_embedded_weights_go_through_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(handover, "_MAX_IN_MEMORY_BYTES", 1000)
    got, size = results(io.load(weighted()))
    assert_same(got, WANT)
    assert size < OUTER.nbytes


def test_embedded_weights_that_no_model_can_hold_go_through_files(monkeypatch):
    monkeypatch.setattr(weights, "MAX_EMBEDDED_BYTES", 1000)
    monkeypatch.setattr(handover, "_MIN_FILE_BYTES", 1000)
    got, size = results(io.load(weighted()))
    assert_same(got, WANT)
    assert size < OUTER.nbytes


def test_over_2_gb_of_weights_are_never_read(tmp_path):
    proto = parse("""g (int64 n) => (float[?,?] y) {
        y = Loop(n, "") <body = b (int64 i, bool c) => (bool c, float[?] row) {
            row = Gather(w, i) }> }""")
    weight = proto.graph.initializer.add(
        name="w", data_type=1, dims=[2**27 + 8, 4], data_location=1
    )
    weight.external_data.add(key="location", value="w.bin")
    with (tmp_path / "w.bin").open("wb") as file:
        file.write(data(2, 4).tobytes())
        file.truncate((2**27 + 8) * 16)
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    model = edited(tmp_path / "m.onnx")
    with io.for_ort(model) as ready:
        got = session(ready.data, config=ready.config).run(None, {"n": np.array(2)})
    assert_same(got, [data(2, 4)])
    assert io.to_proto(model).graph.initializer[0].external_data[0].value == "w.bin"


@pytest.mark.parametrize("target", ["other/out.onnx", "source/out.onnx", "source/old.onnx"])
def test_saving_beside_the_source_or_elsewhere(tmp_path, target):
    source = saved(tmp_path / "source", "old.onnx.data")
    (tmp_path / "other").mkdir()
    io.save(edited(source), tmp_path / target)
    for path in (source, tmp_path / target):
        assert_same(session(str(path)).run(None, {"x": X}), WANT)
        assert path.stat().st_size < OUTER.nbytes + INNER.nbytes


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path):
    source, target = saved(tmp_path / "source"), tmp_path / "out.onnx"
    model = edited(source)
    target.write_bytes(b"old")
    os.truncate(f"{source}.data", 100)
    with pytest.raises(OSError, match="shorter"):
        io.save(model, target)
    assert target.read_bytes() == b"old"
    assert {path.name for path in tmp_path.iterdir()} == {"source", "out.onnx"}


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("gone", "no such file"),
        ("short", "has only 9 bytes"),
        ("../w", "outside"),
        ("link", "outside"),
    ],
)
def test_bad_external_data_is_named(tmp_path, location, message):
    path = saved(tmp_path / "model")
    (tmp_path / "w").write_bytes(bytes(5000))
    (path.parent / "short").write_bytes(bytes(9))
    (path.parent / "link").symlink_to(tmp_path / "w")
    proto = onnx.load(path, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = location
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(io.ModelError, match=f"'outer'.*{message}"):
        io.load(path)


def test_missing_empty_and_damaged_files(tmp_path):
    with pytest.raises(FileNotFoundError):
        io.load(tmp_path / "none.onnx")
    whole = weighted().SerializeToString()
    for source, message in ((b"", "empty"), (whole[:-500], "cut short"), (tmp_path, "not a file")):
        with pytest.raises(io.ModelError, match=message):
            io.load(source)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("h2 = Add(h, nowhere)", "'nowhere', which nothing defines"),
        ("t = Neg(h2) h2 = Neg(t)", "cycle"),
        ("h2 = Gather(h)", "lacks its input indices"),
        ("h2 = Concat(h, h)", "needs an attribute axis"),
        ("t = Neg(h)", "Nothing defines 'h2'"),
    ],
)
def test_malformed_graphs_are_named(nodes, message):
    text = f"""g (int64 n, float x) => (float y) {{
        y = Loop(n, "", x) <body = b (int64 i, bool c, float h)
            => (bool c, float h2) {{ {nodes} }}> }}"""
    with pytest.raises(io.ModelError, match=message):
        io.load(parse(text))


def test_the_callers_proto_is_left_alone():
    proto = weighted()
    proto.graph.node[1].attribute[0].g.initializer[0].name = "y"  # Shadows, so it is renamed.
    proto.graph.node[1].attribute[0].g.node[1].input[1] = "y"
    before = proto.SerializeToString()
    assert_same(run(io.to_proto(edited(proto)), x=X), WANT)
    assert proto.SerializeToString() == before


def test_unsorted_nodes_odd_names_and_ir_version_3():
    proto = weighted()
    body = proto.graph.node[1].attribute[0].g
    body.node.reverse()
    body.node[0].input[0] = body.node[1].output[0] = "ortgpu"
    proto.graph.node[1].name = '"; 循环\n'
    proto.ir_version = 3
    for graph in (proto.graph, body):
        graph.input.append(helper.make_tensor_value_info(graph.initializer[0].name, 1, [400]))
    result, records = optimized(proto)
    assert_same(run(result, x=X), WANT)
    assert {record.node for record in records} == {'"; 循环\n'}


def test_an_initializer_that_is_also_an_input_is_not_a_constant():
    proto = parse("""g (float x, int64 n) => (float[?] y) <int64 n = {0}> {
        y = Loop(n, "") <body = b (int64 i, bool c) => (bool c, float q) {
            t = Cast<to = 1>(n) q = Mul(x, t) }> }""")
    assert_same(run(optimized(proto)[0], x=np.float32(3), n=2), [np.float32([6, 6])])


def test_map_outputs_and_sparse_weights():
    proto = parse("""g (int64 n, float[1,2] x) => (seq(map(int64, float)) y) {
        f = Loop(n, "", x) <body = b (int64 i, bool c, float[1,2] h) => (bool c, float[1,2] h2) {
            h2 = Add(h, w) }>
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 9]>(f) }""")
    parts = numpy_helper.from_array(np.float32([5]), "w"), numpy_helper.from_array(np.array([1]))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [1, 2]))
    result, _ = optimized(proto)
    assert result.graph.output == proto.graph.output
    assert run(result, n=2, x=np.float32([[1, 1]])) == [[{7: 1, 9: 11}]]


def test_functions_with_attributes_are_inlined_for_each_call():
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    result, _ = optimized(
        parse(f"""g (int64 n, float x) => (float y, float z) {{
            t = local.Repeat<by = 2.0>(n, x) y, z = local.Twice(n, t) }}
        {header} Twice (n, x) => (y, x) {{ y = local.Repeat<by = 10.0>(n, x) }}
        {header} Repeat <by> (n, x) => (y) {{
            y = Loop(n, "", x) <body = b (int64 i, bool c, float h) => (bool c, float h2) {{
                k = Constant<value_float: float = @by>() h2 = Mul(h, k) }}> }}""")
    )
    assert not result.functions
    assert len({node.name for node in result.graph.node if node.op_type == "Loop"}) == 2
    assert run(result, n=2, x=np.float32(1)) == [400, 4]


def test_a_model_with_no_loop_is_untouched():
    proto = parse("g (float x) => (float y) { t = Identity(x) unused = Neg(x) y = Identity(t) }")
    result, records = optimized(proto)
    assert records == []
    assert onnx.printer.to_text(result.graph) == onnx.printer.to_text(proto.graph)


def nested(depth):
    text = "r0 = Concat<axis = 0>(h0, x)"
    for k in range(depth):
        text = f"""r{k + 1} = Loop(n, "", h{k + 1}) <body = b (int64 i{k}, bool c{k}, float[?] h{k})
            => (bool c{k}, float[?] r{k}) {{ {text} }}>"""
    return parse(f"g (int64 n, float[1] x, float[1] h{depth}) => (float[?] r{depth}) {{ {text} }}")


def test_the_deepest_nest_works_and_a_deeper_one_is_refused():
    got = run(optimized(nested(5))[0], n=2, x=np.float32([2]), h5=np.float32([1]))
    assert_same(got, [np.float32([1] + [2] * 32)])
    depth = protos.MAX_NESTING
    optimized(nested(depth))  # Older ORT takes time exponential in the depth to load this.
    with pytest.raises(io.ModelError, match=f"limit is {depth}"):
        io.load(nested(depth + 1))


@pytest.mark.parametrize(
    ("last", "message"), [("Neg", "limit is 500,000"), ("local.F0", "call themselves")]
)
def test_functions_that_expand_without_bound_are_refused(last, message):
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    callees = [*(f"local.F{k}" for k in range(1, 40)), last]
    functions = (
        f"{header} F{k} (x) => (y) {{ t = {f}(x) y = {f}(t) }}" for k, f in enumerate(callees)
    )
    with pytest.raises(io.ModelError, match=message):
        io.load(parse("g (float x) => (float y) { y = local.F0(x) }" + " ".join(functions)))


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from(["f4", "f8", "f2", "i8", "u1", "c8", "O"]))
    array = np.arange(draw(st.sampled_from([0, 3, 256, 257, 1500]))).astype(dtype)
    kind = helper.np_dtype_to_tensor_dtype(array.dtype)
    array = array.astype("S") if dtype == "O" else array
    raw = dtype != "O" and draw(st.booleans())
    made = helper.make_tensor("t", kind, array.shape, array if raw else array.tolist(), raw)
    made.doc_string = draw(st.sampled_from(["", "d" * 2000, "/in the model"]))
    return made


def nests(inner):
    attributes = st.fixed_dictionaries({}, optional={"g": inner, "t": tensors()})
    nodes = attributes.map(lambda found: helper.make_node("Op", [], [], i=[7] * 600, **found))
    parts = st.tuples(st.lists(nodes, max_size=2), st.lists(tensors(), max_size=2))
    return parts.map(lambda both: helper.make_graph(both[0], "g", [], [], both[1]))


@given(nests(nests(st.just(onnx.GraphProto(name="leaf")))))
def test_skimming_and_filling_lose_nothing(graph):
    def read(data):
        proto = onnx.ModelProto.FromString(data)
        found = [m for m in protos.messages(proto) if isinstance(m, onnx.TensorProto)]
        sizes = [max(len(t.raw_data), 4 * len(t.float_data), 8 * len(t.double_data)) for t in found]
        arrays = [
            (t.doc_string, numpy_helper.to_array(t).tolist()) for t in found if not t.external_data
        ]
        return max(sizes, default=0), arrays, [node.op_type for node in protos.nodes(proto)]

    function = onnx.FunctionProto(node=graph.node)
    data = onnx.ModelProto(graph=graph, functions=[function], doc_string="end").SerializeToString()
    skimmed = wire.skim(data)
    assert read(skimmed)[0] <= 1024
    assert read(b"".join(wire.fill(skimmed, data)))[1:] == read(data)[1:]


@given(st.data())
def test_a_damaged_model_loads_or_is_named(data):
    whole = bytearray(weighted().SerializeToString())
    places = st.one_of(st.integers(0, 300), st.integers(len(whole) - 1700, len(whole) - 1))
    whole[data.draw(places)] = data.draw(st.integers(0, 255))
    try:
        assert io.load(bytes(whole)).graph.outputs
    except io.ModelError as error:
        assert str(error)


def test_a_proto_that_protobuf_cannot_serialise_is_taken_in_pieces(monkeypatch):
    for kind in onnx.ModelProto, onnx.GraphProto, onnx.TensorProto:

        def limited(self, real=kind.SerializeToString):
            if len(data := real(self)) > 1000:
                raise EncodeError
            return data

        monkeypatch.setattr(kind, "SerializeToString", limited)
    pieces = wire.serialize(weighted())
    assert len(pieces) > 1 and onnx.ModelProto.FromString(b"".join(pieces)) == weighted()


def test_an_embedded_weight_of_the_wrong_size_is_named():
    proto = weighted()
    proto.graph.initializer[0].dims[0] = 401
    with pytest.raises(io.ModelError, match="'outer' has 1600 bytes, where its shape needs 1604"):
        io.load(proto)

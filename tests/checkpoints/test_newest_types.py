"""Q1_0, Q2_0 and F8_E4M3, which gguf-py cannot write by name. Expected values are NumPy's, from ggml's description."""

import gguf
import jax
import numpy as np
import pytest

import moejax
from moejax import CheckpointError
from moejax.checkpoints import open_checkpoint
from moejax.checkpoints.gguf.container import read_gguf
from moejax.checkpoints.sources import open_outline
from moejax.kernels import Kernels, matmul
from moejax.quant import dequantize
from tests.support.models import LOPSIDED, write_gguf
from tests.support.weights import NEWEST_TYPES, as_weight, decode, decode_scale_first, nmse, random_bytes

SMALL = LOPSIDED | {"hidden_size": 256, "num_experts": 3, "moe_intermediate_size": 128, "num_hidden_layers": 1}
STACK, MATRIX = "blk.0.ffn_up_exps.weight", "blk.0.attn_q.weight"
SHAPES = {STACK: (3, 128, 256), MATRIX: (SMALL["num_attention_heads"] * SMALL["head_dim"], 256)}
IDS = np.arange(9)[None]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return gguf.GGUFReader(write_gguf(tmp_path_factory.mktemp("base") / "base.gguf", SMALL, vocabulary=False))


def write(path, base, replaced):
    """`replaced` has a shape, a type's number and bytes for each name. They come last in the file."""
    writer = gguf.GGUFWriter(path, "qwen3moe")
    for key, field in base.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    kept = {each.name: (each.data.shape, 0, each.data) for each in base.tensors if each.name not in replaced}
    for name, (shape, number, data) in (kept | replaced).items():
        writer.add_tensor_info(name, shape, np.float32, data.nbytes, number)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for _, _, data in (kept | replaced).values():
        writer.write_tensor_data(np.array(data))
    writer.close()
    return path


def as_floats(values):
    return {name: (each.shape, 0, np.float32(each)) for name, each in values.items()}


def packed_file(path, base, rng, kind, scaled=False):
    tensors, values = {}, {}
    for name, shape in SHAPES.items():
        data = random_bytes(rng, shape, kind, 50 if scaled else 0.02)
        tensors[name], values[name] = (shape, NEWEST_TYPES[kind], data), decode(data, kind)
        if scaled:
            scales = np.float32(rng.uniform(2e-4, 8e-4, shape[:-2] or 1))
            tensors |= as_floats({name.replace("weight", "scale"): scales})
            values[name] *= scales.reshape(*shape[:-2], 1, 1)
    return write(path, base, tensors), values


def assert_holds(source, values):
    tensors = open_checkpoint(source).tensors
    for name, role in {STACK: "up", MATRIX: "query"}.items():
        if name in values:
            np.testing.assert_allclose(dequantize(tensors[0, role].read()), values[name], rtol=2e-7)


CASES = pytest.mark.parametrize(("kind", "scaled"), [*((kind, False) for kind in NEWEST_TYPES), ("F8_E4M3", True)])


@CASES
def test_a_model_computes_as_its_values_do(base, tmp_path, rng, kind, scaled):
    path, values = packed_file(tmp_path / "packed.gguf", base, rng, kind, scaled)
    assert_holds(path, values)
    want = moejax.load(write(tmp_path / "floats.gguf", base, as_floats(values)), backend="reference").logits(IDS)
    for backend, tolerance in {"reference": 1e-10, "cpu": 1e-4}.items():
        assert nmse(moejax.load(path, backend=backend).logits(IDS), want) < tolerance


@CASES
@pytest.mark.parametrize("name", ["copy.gguf", "copy"])
def test_saving_keeps_the_type_and_the_values(base, tmp_path, rng, kind, scaled, name):
    path, values = packed_file(tmp_path / "packed.gguf", base, rng, kind, scaled)
    moejax.load(path).save(tmp_path / name)
    assert open_checkpoint(tmp_path / name).tensors[0, "up"].type_name == kind
    assert_holds(tmp_path / name, values)


@pytest.mark.parametrize("tokens", [1, 9])
def test_the_cpu_keeps_the_subnormals_of_unscaled_float8(tokens):
    codes = np.uint8([code for code in range(256) if code & 0x7F != 0x7F])[:, None].repeat(tokens, axis=1)
    kernels, x = Kernels("cpu"), np.eye(tokens, dtype=np.float32)
    (got,) = jax.jit(lambda weight: matmul(kernels, x, [weight]))(kernels.place(as_weight(codes, "F8_E4M3")))
    np.testing.assert_array_equal(got, decode(codes, "F8_E4M3").T)


@pytest.mark.parametrize("names", [[MATRIX, STACK], [STACK]], ids=["by offsets", "by the file's size"])
def test_bonsais_older_blocks_of_128_are_told_from_q2_0(base, tmp_path, rng, names):
    tensors, values = {}, {}
    for name in names:
        blocks = rng.integers(0, 256, (np.prod(SHAPES[name]) // 128, 34), np.uint8)
        blocks[:, :2] = np.float16(rng.uniform(0.01, 0.03, (len(blocks), 1))).view(np.uint8)
        tensors[name] = SHAPES[name], 42, blocks
        values[name] = decode_scale_first(blocks, 2, [-1, 0, 1, 2], 128).reshape(SHAPES[name])
    assert_holds(path := write(tmp_path / "old.gguf", base, tensors), values)
    second_half_of_a_block = np.empty((2, 18), np.uint8)
    open_checkpoint(path).tensors[0, "up"].fill(second_half_of_a_block, 2, 5, 18)
    np.testing.assert_array_equal(decode(second_half_of_a_block, "Q2_0"), values[STACK][2, 5:7, 64:128])
    if MATRIX in names:
        picked = open_checkpoint(path).tensors[0, "query"].pick_rows(np.array([7, 2]))
        np.testing.assert_array_equal(decode(picked, "Q2_0"), values[MATRIX][[7, 2]])


def test_a_header_alone_is_enough_to_plan(base, tmp_path, rng):
    path, _ = packed_file(tmp_path / "packed.gguf", base, rng, "Q2_0")
    path.write_bytes(path.read_bytes()[: read_gguf(path)[1][0].start])
    assert open_outline(str(path)).types[0, "up"] == "Q2_0"


@pytest.mark.parametrize(("number", "bytes_in_128"), [(41, 24), (42, 24), (42, 56), (43, 18)])
def test_a_forks_other_use_of_a_number_is_refused(base, tmp_path, number, bytes_in_128):
    data = {name: np.zeros((np.prod(shape) // 128, bytes_in_128), np.uint8) for name, shape in SHAPES.items()}
    path = write(tmp_path / "fork.gguf", base, {name: (SHAPES[name], number, data[name]) for name in SHAPES})
    with pytest.raises(CheckpointError, match=f"{STACK} has {data[STACK].size:,} bytes before the next"):
        open_checkpoint(path)

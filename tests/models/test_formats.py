"""Each format of quantized checkpoint, against the same values in floats."""

import json
import shutil

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from dynamo_mm.errors import StartupError
from dynamo_mm.models.loading.formats.quantized import QuantizedCheckpoint, choose_reader
from dynamo_mm.models.registry import open_model, read_config
from tests.models import library_layers
from tests.models.driver import Driver, assert_matches, edit_json
from tests.support.oracle import Oracle
from tests.support.packing import LINEARS, Awq, Compressed, Fp8, Gptq, calibrate, pack

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GROUPS = {"strategy": "group", "group_size": 16}
W4A16 = Compressed("pack-quantized", {"num_bits": 4} | GROUPS)
SCHEMES = {
    "W4A16 with zeros": Compressed("pack-quantized", {"num_bits": 4, "symmetric": False} | GROUPS),
    "W8A16 with zeros": Compressed("pack-quantized", {"symmetric": False} | GROUPS),
    "W4A16 by channel": Compressed("pack-quantized", {"num_bits": 4, "strategy": "channel"}),
    "W8A8 with zeros": Compressed("int-quantized", {"symmetric": False, "strategy": "channel"}),
    "int8 by tensor": Compressed("naive-quantized", {"symmetric": False, "strategy": "tensor"}),
    "FP8 in uneven blocks": Compressed(
        "float-quantized", {"type": "float", "strategy": "block", "block_structure": [24, 40]}
    ),
    "block FP8": Fp8(),
    "block FP8 with powers of two": Fp8(scale_fmt="ue8m0"),
    "FP8 by tensor": Fp8(None),
    "GPTQ": Gptq(sym=True),
    "GPTQ v2 with desc_act": Gptq(8, 40, desc_act=True, layout="gptq_v2"),
    "AWQ": Awq(),
}


def assert_twins(packed, twin):
    assert_matches(Driver(packed), Oracle(twin), QUESTION, chunks=(13,))


def edit_tensors(directory, change):
    path = directory / "model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


@pytest.mark.parametrize("name", library_layers.LAYERS)
def test_layers_packed_by_the_gptq_and_awq_libraries(name, tmp_path):
    shutil.copy(library_layers.FILE, tmp_path / "model.safetensors")
    reader = choose_reader({"quantization_config": library_layers.LAYERS[name].config()})
    source = QuantizedCheckpoint(tmp_path, reader)
    values = source.load(f"{name}_values")
    weight = source.packed(name, *values.shape, dry=False)
    assert torch.equal(weight.dense(torch.float32), values)
    assert source.packed(name, *values.shape, dry=True).nbytes == weight.nbytes


@pytest.mark.parametrize("preset", ["W4A16", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_a_model_saved_by_compressed_tensors(preset, checkpoint, tmp_path):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    packed, twin = (shutil.copytree(checkpoint("qwen2"), tmp_path / name) for name in "ab")
    sizes = {"hidden_size": 256, "intermediate_size": 384, "initializer_range": 0.05}
    torch.manual_seed(0)
    model = tf.Qwen2ForCausalLM(tf.AutoConfig.from_pretrained(packed, **sizes))
    model.config.save_pretrained(twin)
    names = set(model.state_dict())
    ignore = ["lm_head", "re:.*layers.1.self_attn.k_proj", "model.layers.2.mlp.up_proj"]
    config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=ignore)
    apply_quantization_config(model, config)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            module.weight_scale.data.copy_(calibrate(module.weight.data, scheme.weights)[0])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(packed)
    compressor.update_config(packed)
    compressor.decompress_model(model)
    floats = {name: tensor for name, tensor in model.state_dict().items() if name in names}
    save_file(floats, twin / "model.safetensors", {"format": "pt"})
    assert_twins(packed, twin)
    sizes = [open_model(folder).weight_bytes("decoder", torch.float32) for folder in (packed, twin)]
    assert sizes[0] < 0.55 * sizes[1]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_gives_the_logits_of_its_values(scheme, checkpoint, tmp_path):
    assert_twins(*pack(checkpoint("qwen2"), tmp_path, SCHEMES[scheme]))


def test_older_compressed_tensors_shuffle_groups_and_store_plain_zeros(checkpoint, tmp_path):
    def shuffled(weight):
        order = torch.randperm(weight.shape[1])
        values, tensors = Compressed("int-quantized", GROUPS)(weight[:, order])
        back = order.argsort()
        zeros = torch.zeros_like(tensors["weight_scale"], dtype=torch.int8)
        older = {"weight_g_idx": back.int() // 16, "weight_zero_point": zeros}
        return values[:, back], tensors | older | {"weight": tensors["weight"][:, back]}

    shuffled.config = Compressed("int-quantized", GROUPS).config
    assert_twins(*pack(checkpoint("qwen2"), tmp_path, shuffled))


def test_the_parts_of_a_fused_layer_may_be_packed_differently(checkpoint, tmp_path):
    schemes = {
        r".*0\.self_attn\.v_proj": Gptq(8),
        r".*1\.self_attn\.k_proj": Gptq(group=32),
        r".*1\.mlp\.up_proj": Gptq(desc_act=True),
        r".*2\.mlp\.gate_proj": None,
        LINEARS: Gptq(),
    }
    dynamic = {"+:.*v_proj": {"bits": 8}, "+:.*k_proj": {"group_size": 32}, "-:.*gate_proj": {}}
    assert_twins(*pack(checkpoint("qwen2"), tmp_path, schemes, bits=4, dynamic=dynamic))


@pytest.mark.parametrize("family", ["qwen2", "qwen3"], ids=["own head", "tied"])
def test_a_packed_embedding_table(family, checkpoint, tmp_path):
    assert_twins(*pack(checkpoint(family), tmp_path, {"": W4A16}))


def test_a_packed_head_wins_over_the_tie(checkpoint, tmp_path):
    packed, twin = pack(checkpoint("qwen2"), tmp_path, Gptq())
    edit_json(packed / "config.json", lambda config: config | {"tie_word_embeddings": True})
    assert_twins(packed, twin)


def compressed(layout="pack-quantized", **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4} | GROUPS | weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'; supported: 'compressed-tensors'"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt NVFP4"),
        ({"bits": 4, "group_size": 64}, "unnamed"),
        (compressed("nvfp4-pack-quantized", type="float"), "nvfp4"),
        (compressed("mxfp8-quantized", type="float", num_bits=8), "mxfp8"),
        (compressed("mixed-precision", type="float"), "float4"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed("dense"), "dense"),
        (compressed(num_bits=3), "int3"),
        (compressed(strategy="tensor_group"), "tensor_group"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (compressed() | {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        (compressed() | {"config_groups": ["Linear"]}, "malformed"),
        (Fp8().config() | {"fmt": "e5m2"}, "e5m2"),
        (Fp8().config() | {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        (Gptq(2).config(), "GPTQ bits is 2"),
        (Gptq().config() | {"dynamic": {"+:.*": {"bits": 3}}}, "GPTQ bits is 3"),
        (Gptq(layout="marlin").config(), "marlin"),
        (Gptq().config() | {"is_marlin_format": True}, "marlin"),
        (Gptq().config() | {"pack_dtype": "int16"}, "int16"),
        (Gptq().config() | {"rotation": "hadamard"}, "rotation"),
        (Awq().config() | {"version": "GEMV"}, "gemv"),
        (Awq().config() | {"backend": "llm-awq"}, "llm-awq"),
        (Awq().config() | {"bits": 8}, "AWQ bits is 8"),
    ],
)
def test_the_config_alone_is_enough_to_refuse_by_name(config, cause, checkpoint, tmp_path):
    top = json.loads((checkpoint("qwen2") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(top | {"quantization_config": config}))
    with pytest.raises(StartupError, match=cause):
        read_config(tmp_path)
    assert read_config(tmp_path, settings_only=True)[0].text.hidden_size == 64


@pytest.mark.parametrize(
    ("scheme", "changes", "tensors", "cause"),
    [
        (Gptq(), {"group_size": 128}, {}, "how 4 scales cover 64 values"),
        (Gptq(), {"bits": 8}, {}, r"qweight has shape \(8, "),
        (Awq(), {"quant_method": "gptq"}, {}, r"qweight has shape \(64, "),
        (Gptq(), {"quant_method": "fp8"}, {}, "no tensor lm_head.weight .*qweight"),
        (Gptq(), {}, {"g_idx": torch.zeros(64).int()}, "g_idx does not make groups of 16"),
        (Awq(), {}, {"pre_quant_scale": torch.ones(64)}, "pre_quant_scale is not supported"),
        (Fp8(None), {}, {"weight": torch.ones(64, 64).to(torch.float8_e5m2)}, "F8_E5M2"),
        (Fp8(None), {}, {"weight": torch.ones(64, 64)}, "weight is F32"),
        (Fp8(None), Awq().config(), {}, r"lm_head.weight is quantized \(F8_E4M3\)"),
        (W4A16, compressed(symmetric=False), {}, "no weight_zero_point"),
    ],
)
def test_tensors_that_belie_the_config_are_refused(
    scheme, changes, tensors, cause, checkpoint, tmp_path
):
    packed, _ = pack(checkpoint("qwen2"), tmp_path, scheme, **changes)
    own = {f"model.layers.1.self_attn.o_proj.{part}": value for part, value in tensors.items()}
    edit_tensors(packed, lambda stored: stored | own)
    with pytest.raises(StartupError, match=cause):
        open_model(packed)
    assert open_model(packed, settings_only=True).shape.caches[0].layers == 3

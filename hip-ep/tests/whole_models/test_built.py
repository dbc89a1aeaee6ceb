"""What onnxruntime-genai's builder makes of small seeded checkpoints, each in one partition.

The reference is one run of the CPU provider, over all tokens, of the float32 model that the builder makes of the same
checkpoint for the CPU. That has the same quantised weights, in their plain layout.
"""

import json
import os
import subprocess

import numpy as np
import onnx
import pytest

from harness import F32, ROOT, assert_close, cpu_session, provider_session
from harness.graph import element_type
from harness.install import require

pytestmark = pytest.mark.full

DENSE = ["llama", "llama-tied", "mistral", "qwen2", "qwen3", "phi2", "phi3", "phi3-long", "granite", "lfm2"]
DENSE += ["gemma2", "gemma3", "gemma4", "qwen3.5"]
SPARSE = ["gpt-oss", "qwen3.5-moe", "lfm2-moe", "gemma4-moe"]
RECIPES = [f"{name}:{provider}:int4" for name in DENSE + SPARSE for provider in ("cuda", "cpu")]
RECIPES += [f"{name}:{provider}:int8" for name in ("llama", "llama-tied", "gpt-oss") for provider in ("cuda", "cpu")]
RECIPES += [f"llama:cuda:{precision}:matmulnbits_weights_prepacked=1" for precision in ("int4", "int8")]
RECIPES += ["qwen3.5:cuda:int4:linear_attn_op=gated_delta_net", "gpt-oss:cuda:int4:moe_quant_type=mxfp4"]
PAGED = [f"{name}:cuda:int4:use_paged_attention=true" for name in ("llama", "qwen3", "gemma3", "gpt-oss", "qwen3.5")]
# For each position's logits, after two layers whose products take half floats.
TOLERANCE = 1e-2
TOKENS = np.random.default_rng(0).integers(1, 257, (2, 40))
PAGE_SIZE = 16


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Gives the model of a recipe. One child makes them all, since importing PyTorch takes longer than a build."""
    folder, torch = tmp_path_factory.mktemp("built"), require(ROOT / ".deps/torch", "models")
    command = [torch / "bin/python", "-s", "-m", "models.decoders.built", folder]
    variables, pipes = os.environ | {"LD_LIBRARY_PATH": str(torch / "lib")}, dict.fromkeys(["stdin", "stdout"], -1)
    with subprocess.Popen(command, cwd=ROOT, env=variables, text=True, **pipes) as child:

        def built(recipe):
            print(recipe, file=child.stdin, flush=True)
            path = child.stdout.readline().strip()
            assert path, f"the builder failed on {recipe}"
            return folder / path / "model.onnx"

        yield built


def with_dense_experts(model, dense):
    """`model` with the experts of a build that has not quantised them."""
    experts = (node for node in dense.graph.node if node.op_type == "MoE")
    for node in (node for node in model.graph.node if node.op_type == "QMoE"):
        result = node.output[0]
        node.CopyFrom(next(experts))
        node.output[0] = result
        known = {weight.name for weight in model.graph.initializer}
        model.graph.initializer.extend(w for w in dense.graph.initializer if w.name in set(node.input) - known)
    return model


def with_expanded_bytes(model):
    """For experts of 8 bits the CPU provider would round the activations to 8 bits too."""
    weights = {weight.name: weight for weight in model.graph.initializer}
    for node in (node for node in model.graph.node if node.op_type == "QMoE"):
        for codes, scales in (node.input[2:4], node.input[5:7]):
            steps, sizes = (onnx.numpy_helper.to_array(weights[name]) for name in (codes, scales))
            matrices = (steps - F32(128)) * sizes.repeat(steps.shape[2] // sizes.shape[2], 2)
            weights[codes].CopyFrom(onnx.numpy_helper.from_array(matrices, codes))
        kept = {
            a.name: onnx.helper.get_attribute_value(a) for a in node.attribute if not a.name.endswith(("bits", "size"))
        }
        inputs = [node.input[position] for position in (0, 1, 2, 4, 5, 7)]
        node.CopyFrom(onnx.helper.make_node("MoE", inputs, node.output, domain=node.domain, **kept))
    return model


def without_geglu(model):
    """The CPU provider lacks that activation, so both sides get another. test_experts.py has a reference for it."""
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.s == b"geglu":
            attribute.s = b"swiglu"
    return model


def blank(session, path, **sizes):
    """Zeros for each cache and state of two sequences."""
    config = json.loads(path.with_name("genai_config.json").read_text("utf-8"))
    sizes |= {"batch_size": 2, "kv_cache_dim": config["model"]["decoder"]["head_size"]}
    types = {"tensor(float16)": np.float16, "tensor(float)": F32}
    states = (value for value in session.get_inputs() if value.name.startswith("past") and value.type in types)
    return {value.name: np.zeros([sizes.get(d, d) for d in value.shape], types[value.type]) for value in states}


def advance(session, inputs, states):
    """The logits, and the states of the next step."""
    inputs = {value.name: (inputs | states)[value.name] for value in session.get_inputs()}
    outputs = dict(zip((value.name for value in session.get_outputs()), session.run(None, inputs), strict=True))
    return outputs, {name: outputs["present." + name.partition(".")[2]] for name in states}


def padded_inputs(session, start, end):
    positions = np.tile(np.arange(start, end), (2, 1))
    if any(value.name == "position_ids" and len(value.shape) == 3 for value in session.get_inputs()):
        positions = np.tile(positions, (3, 1, 1))
    return {"input_ids": TOKENS[:, start:end], "attention_mask": np.ones((2, end), int), "position_ids": positions}


class Reference:
    def __init__(self, build, recipe):
        name, _, precision, *extras = recipe.split(":")
        path = build(f"{name}:cpu:{precision}:accuracy_level=1:windowed_kv_cache=false")
        model = without_geglu(onnx.load(path))
        if "moe_quant_type=mxfp4" in extras:
            model = with_dense_experts(model, onnx.load(build(f"{name}:cpu:fp32")))
        elif precision == "int8":
            model = with_expanded_bytes(model)
        routers = [node.input[1] for node in model.graph.node if node.op_type in ("MoE", "QMoE")]
        model.graph.output.extend(onnx.helper.make_tensor_value_info(x, element_type(F32), None) for x in routers)
        cpu = cpu_session(model)
        states = blank(cpu, path, past_sequence_length=0)
        outputs = advance(cpu, padded_inputs(cpu, 0, TOKENS.shape[1]), states)[0]
        # Where the last expert chosen and the first one left out all but tie, rounding may rightly swap them.
        self.logits, self.decided = outputs["logits"], np.ones(TOKENS.shape, bool)
        for ranked in (np.sort(outputs[router]).reshape(*TOKENS.shape, -1) for router in routers):
            self.decided &= ranked[..., -2] - ranked[..., -3] > 0.01 * ranked.std()
        assert self.decided.mean() > 0.7

    def compare(self, row, start, logits):
        for position in np.flatnonzero(self.decided[row, start : start + len(logits)]):
            where = f"row {row}, position {start + position}"
            assert_close(logits[position].astype(F32), self.logits[row, start + position], TOLERANCE, where)


def in_one_partition(path):
    """It opens only if no node is left to the CPU."""
    return provider_session(without_geglu(onnx.load(path)))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_prompt_a_chunk_and_steps(build, recipe):
    reference, session = Reference(build, recipe), in_one_partition(build(recipe))
    states = blank(session, build(recipe), past_sequence_length=TOKENS.shape[1], past_sliding_length=12)
    for start, end in [(0, 33), (33, 38), (38, 39), (39, 40)]:
        outputs, states = advance(session, padded_inputs(session, start, end), states)
        for row, logits in enumerate(outputs["logits"]):
            reference.compare(row, start, logits)


@pytest.mark.parametrize("recipe", PAGED)
def test_sequences_without_padding(build, recipe):
    reference, session = Reference(build, recipe), in_one_partition(build(recipe))
    states = blank(session, build(recipe), num_blocks=8, num_blocks_windowed=8, block_size=PAGE_SIZE)
    table, pasts = np.int32([[5, 0, 3], [2, 7, 4]]), np.int32([0, 0])
    for counts in np.int32([[35, 3], [1, 34], [1, 1]]):
        positions = [np.arange(past, past + count) for past, count in zip(pasts, counts, strict=True)]
        inputs = {
            "input_ids": np.concatenate([row[own] for row, own in zip(TOKENS, positions, strict=True)]),
            "position_ids": np.tile(np.concatenate(positions), (3, 1)),
            "cumulative_sequence_lengths": np.int32([0, *counts.cumsum()]),
            "past_sequence_lengths": pasts,
            "block_table": table,
            "block_table_windowed": table,
            "attention_metadata": np.int32([0, 0, 0]),
        }
        outputs, states = advance(session, inputs, states)
        for row, logits in enumerate(np.split(outputs["logits"], counts[:1])):
            reference.compare(row, pasts[row], logits)
        pasts = pasts + counts

"""Small models for tests of the provider and the tools, where the operators do not matter."""

from harness.graph import F16, F32, U8, Graph


def perceptron(seed: int = 0) -> Graph:
    """Two layers, and so two launches, from `x` of shape [n, 16]."""
    g = Graph(seed=seed)
    hidden = g.Tanh(g.MatMul(g.input(F32, ["n", 16], name="x"), g.weight(F32, [16, 32], name="w1"), name="first"))
    return g.output(g.MatMul(hidden, g.weight(F32, [32, 8], name="w2"), name="second"))


def foreign(g: Graph, value: str, name: str = "foreign") -> str:
    """A node that the CPU computes and the provider declines."""
    result: str = g.op("Binarizer", value, domain="ai.onnx.ml", name=name, threshold=0.25)
    return result


def split_by_foreign() -> Graph:
    """Two partitions around a declined node, with one path that bypasses it."""
    g = Graph()
    before = g.Tanh(g.MatMul(g.input(F32, ["n", 16], name="x"), g.weight(F32, [16, 16])))
    return g.output(g.MatMul(g.Add(foreign(g, before), before), g.weight(F32, [16, 4])), before)


def matrix_work() -> Graph:
    """A product, attention and a 4-bit product in fp16: each kind of kernel that uses the matrix instructions."""
    g = Graph(opset=23)
    x = g.input(F16, [1, 40, 64], name="x")
    hidden = g.MatMul(x, g.weight(F16, [64, 64], (-0.2, 0.2)))
    mixed = g.Attention(hidden, x, x, q_num_heads=2, kv_num_heads=2, is_causal=1)
    weights, scales = g.weight(U8, [48, 2, 16]), g.weight(F16, [48, 2], (0.01, 0.05))
    return g.output(g.MatMulNBits(mixed, weights, scales, K=64, N=48, bits=4, block_size=32, domain="com.microsoft"))

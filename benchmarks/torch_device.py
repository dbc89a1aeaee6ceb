"""The GPU as PyTorch sees it: graphs, timing, and what it can do at best."""

from collections.abc import Callable

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def capture(compute: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """Records `compute` as a device graph, after the runs that compile and tune it."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            compute()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = compute()

    # The graph holds the addresses of the weights, so it must keep `compute`, which owns them, alive.
    def replay(_owner: object = compute) -> torch.Tensor:
        graph.replay()
        return output

    return replay


def device_ms(work: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def ceilings() -> tuple[float, float]:
    """Bytes a second, read plus written, in a large copy; and operations a second in a large float16 product."""
    source = torch.randn(1 << 28, device=DEVICE)
    target, square = torch.empty_like(source), torch.randn(8192, 8192, device=DEVICE, dtype=torch.float16)
    copy = min(device_ms(lambda: target.copy_(source)) for _ in range(10))
    multiply = min(device_ms(lambda: square @ square.T) for _ in range(10))
    return 2e3 * source.nbytes / copy, 2e3 * len(square) ** 3 / multiply

"""Resize, and the operators that sample an image where data says."""

import pytest

from harness import F16, F32, I64, U8, Graph, check

TRANSFORMATIONS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
IMAGES = {"h": 7, "w": 10}, {"h": 13, "w": 4}


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_by_scales(mode):
    g = Graph()
    x = g.input(F32, [2, 3, "h", "w"])
    for transformation, scales in zip(
        TRANSFORMATIONS, [[2, 3], [1.75, 0.75], [0.3, 2], [1.5, 2], [2, 0.6]], strict=True
    ):
        g.output(
            g.Resize(x, None, g.const([1, 1, *scales], F32), mode=mode, coordinate_transformation_mode=transformation)
        )
    check(g, *IMAGES)


@pytest.mark.parametrize(
    "settings",
    [
        {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"},
        {"mode": "nearest", "nearest_mode": "round_prefer_ceil", "keep_aspect_ratio_policy": "not_smaller"},
        {"mode": "linear", "antialias": 1},
        {"mode": "cubic", "antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5},
        {"mode": "cubic", "exclude_outside": 1},
        {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0},
    ],
)
def test_resize_to_sizes_that_are_data(settings):
    g = Graph()
    x, sizes = g.input(F32, [1, 2, "h", "w"]), g.input(I64, [2], name="sizes")
    g.output(g.Resize(x, [0.1, -0.15, 0.8, 1.1], None, sizes, axes=[2, 3], **settings))
    check(g, IMAGES[0] | {"sizes": [3, 23]}, IMAGES[1] | {"sizes": [5, 3]})


@pytest.mark.parametrize(("opset", "operator"), [(9, "Upsample"), (10, "Resize")])
def test_the_older_forms(opset, operator):
    g = Graph(opset=opset)
    scales = [1.0, 1.0, 2.5, 2.0]
    g.output(g.op(operator, g.input(U8, [1, 2, "h", "w"]), scales))
    g.output(g.op(operator, g.input(F32, [1, 2, "h", "w"]), scales, mode="linear"))
    check(g, *IMAGES)


@pytest.mark.simulator
def test_bilinear_upsampling_is_one_kernel():
    g = Graph()
    g.output(g.Relu(g.Resize(g.input(F16, [1, 8, "h", "w"]), None, [1.0, 1.0, 2.0, 2.0], mode="linear")))
    assert len(check(g, *IMAGES).launches) == 1


@pytest.mark.parametrize(
    ("mode", "padding", "corners"),
    [("nearest", "reflection", 0), ("linear", "zeros", 0), ("linear", "reflection", 1), ("cubic", "border", 1)],
)
def test_grid_sample(mode, padding, corners):
    g = Graph()
    x, grid = g.input(F32, [2, 3, "h", "w"]), g.input(F32, [2, 5, 6, 2], (-1.7, 1.7))
    check(g.output(g.GridSample(x, grid, mode=mode, padding_mode=padding, align_corners=corners)), *IMAGES)


def test_an_affine_grid_samples_a_volume():
    g = Graph()
    x = g.input(F32, [2, 2, 4, "h", "w"])
    g.output(g.GridSample(x, g.AffineGrid(g.input(F32, [2, 3, 4], (-0.7, 0.7)), g.Shape(x))))
    check(g, *IMAGES)


def test_regions():
    g = Graph()
    x, images = g.input(F32, [2, 3, 12, 15]), g.input(I64, ["n"], (0, 2))
    start = g.input(F32, ["n", 2], (-2, 14))
    boxes = g.Concat(start, g.Add(start, g.input(F32, ["n", 2], (0.5, 18))), axis=1)
    bins = {"output_height": 2, "output_width": 3, "spatial_scale": 0.75}
    g.output(g.RoiAlign(x, boxes, images, **bins), g.RoiAlign(x, boxes, images, mode="max", sampling_ratio=2, **bins))
    regions = g.Concat(g.Unsqueeze(g.Cast(images, to=F32), [1]), boxes, axis=1)
    g.output(g.MaxRoiPool(x, regions, pooled_shape=[2, 3], spatial_scale=0.75))
    check(g, {"n": 9}, {"n": 1})


def test_deformable_convolution():
    g = Graph(opset=22)
    x, offsets, mask = g.input(F32, ["n", 4, 6, 7]), g.input(F32, ["n", 24, 3, 7]), g.input(F32, ["n", 12, 3, 7])
    window = {"strides": [2, 1], "pads": [1, 1, 0, 1], "group": 2, "offset_group": 2}
    g.output(g.DeformConv(x, g.weight(F32, [6, 2, 2, 3]), offsets, g.weight(F32, [6]), mask, **window))
    check(g, {"n": 2})

"""Write a decoder with seeded int4 weights: `python -m models.decoders SHAPE FILE`."""

import argparse
from pathlib import Path

from models.decoders import SHAPES, write

parser = argparse.ArgumentParser(prog="python -m models.decoders", description=__doc__)
parser.add_argument("shape", choices=SHAPES)
parser.add_argument("file", type=Path, help="the model; its weights go beside it, with `.data` added")
parser.add_argument("--layers", type=int, help="keep only so many layers")
parser.add_argument("--small", action="store_true", help="shrink every size, for the simulator")
parser.add_argument("--dtype", choices=["float16", "float32"], default="float16")
parser.add_argument("--last-logits", action="store_true", help="compute the logits of the last position only")
args = parser.parse_args()

shape = SHAPES[args.shape].small() if args.small else SHAPES[args.shape]
write(shape.cut(args.layers) if args.layers else shape, args.file, args.dtype, last_logits=args.last_logits)

"""Make models from the manifest: `python -m models --dir DIR [NAME...]`."""

import argparse
import sys
from pathlib import Path

from models import manifest


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m models", description=__doc__)
    parser.add_argument("names", nargs="*", help="models to make; by default, those that the tests need")
    parser.add_argument("--dir", type=Path, required=True, help="folder for the models")
    parser.add_argument("--all", action="store_true", help="make every model")
    parser.add_argument("--list", action="store_true", help="describe the models, and make none")
    parser.add_argument("--plan", action="store_true", help="print each model's name and its step, and make none")
    args = parser.parse_args()

    models = manifest.load()
    if unknown := [name for name in args.names if name not in models]:
        raise manifest.ModelError(f"no model is named {unknown[0]}; there are {', '.join(models)}")
    names = args.names or [name for name, model in models.items() if model.tested or args.all or args.list]
    for model in (models[name] for name in names):
        if args.list:
            print(f"{model.name:26} {model.about}")
        elif args.plan:
            step = "export" if model.recipe or model.genai else "download"
            print(model.name, "current" if model.is_current(args.dir) else step)
        else:
            print(model.make(args.dir))


if __name__ == "__main__":
    try:
        main()
    except manifest.ModelError as error:
        sys.exit(f"error: {error}")

"""Install conda-forge packages into a folder, without root and without a conda client."""

import argparse
import asyncio
import sys
from pathlib import Path

import rattler


async def install(prefix: Path, specs: list[str], cache: Path) -> None:
    gateway = rattler.Gateway(
        cache_dir=cache / "repodata",
        default_config=rattler.SourceConfig(sharded_enabled=False),
    )
    records = await rattler.solve(
        ["conda-forge"], specs, gateway=gateway, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, target_prefix=prefix, cache_dir=cache / "packages", show_progress=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefix", type=Path, required=True, help="folder to install into")
    parser.add_argument("--cache", type=Path, required=True, help="folder for downloads")
    parser.add_argument("specs", nargs="+", help="package specifications, such as name=1.2.3")
    args = parser.parse_args()
    asyncio.run(install(args.prefix.absolute(), args.specs, args.cache.absolute()))
    sys.stdout.flush()


if __name__ == "__main__":
    main()

name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  schedule:
    - cron: "0 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

env:
  FULL: ${{ github.event_name == 'schedule' || github.event_name == 'workflow_dispatch' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    # Debian has clang 22, and its glibc is old enough for the wheel to serve most systems.
    container: rust:1.95.0-bookworm
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - name: Prepare the container
        run: |
          git config --global --add safe.directory "$PWD"
          rustup component add clippy rustfmt
          apt-get update
          apt-get install -y --no-install-recommends python3-venv mlir-22-tools clang-22 lld-22
      - run: cargo xtask check-windows
      - if: env.FULL != 'true'
        run: cargo xtask test --hip-arch gfx1151
      - if: env.FULL == 'true'
        run: cargo xtask test --hip-arch gfx1151 --full
      - run: cargo xtask package --hip-arch gfx1151
      - uses: actions/upload-artifact@v4
        with:
          name: packages-linux
          path: dist

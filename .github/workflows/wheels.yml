# Builds and tests the wheels of a tagged version. It publishes nothing.
name: wheels
on:
  push:
    tags: ["v*"]
  workflow_dispatch:
permissions:
  contents: read

jobs:
  unix:
    strategy:
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - run: pipx run cibuildwheel
      - uses: actions/upload-artifact@v4
        with: {name: "wheels-${{ matrix.os }}", path: wheelhouse/*.whl}

  windows-build:
    runs-on: ubuntu-24.04
    container: {image: "mambaorg/micromamba:debian12", options: --user root}
    steps:
      - uses: actions/checkout@v4
      - run: .ci/windows /tmp/windows
      - uses: actions/upload-artifact@v4
        with: {name: wheels-windows, path: /tmp/windows/dist/*.whl}

  windows-test:
    needs: windows-build
    runs-on: windows-2025
    defaults:
      run: {shell: bash}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.13"}
      - uses: actions/download-artifact@v4
        with: {name: wheels-windows, path: dist}
      - run: pip install dist/*.whl pytest
      - run: pytest --noconftest -m slow tests/installed

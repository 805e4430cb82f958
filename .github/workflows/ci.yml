name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    # As root on Debian, the script installs the programs that the tests use.
    container:
      image: python:3.14-bookworm
      options: --init
    timeout-minutes: 30
    env:
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-kubectl@v4
      - run: .ci/run

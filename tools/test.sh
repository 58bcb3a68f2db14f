#!/usr/bin/env bash
# Sets everything up, then runs every test: GoogleTest and lit through CTest, then pytest, with
# tests/vllm once for each release of vLLM.
set -euo pipefail
cd "$(dirname "$0")/.."

tools/setup.sh --dev
status=0
ctest --test-dir build --parallel "$(nproc)" --output-on-failure --no-tests=error || status=$?
build/venv/bin/python -m pytest --numprocesses 2 || status=$?
for vllm in build/vllm/[0-9]*; do
  PYTHONPATH=$vllm build/vllm/venv/bin/python -m pytest tests/vllm || status=$?
done
exit $status

#!/usr/bin/env bash
# Sets everything up, then runs every test: GoogleTest and lit through CTest, then pytest, with
# tests/vllm once for each release of vLLM.
set -euo pipefail
cd "$(dirname "$0")/.."

tools/setup.sh --dev
status=0
ctest --test-dir build --parallel "$(nproc)" --output-on-failure --no-tests=error || status=$?
build/venv/bin/python -m pytest --numprocesses 2 || status=$?
# Each run keeps one core busy, so they go side by side. They print when they have ended.
declare -A runs
for vllm in build/vllm/[0-9]*/; do
  PYTHONPATH=$vllm OMP_NUM_THREADS=1 build/vllm/venv/bin/python -m pytest tests/vllm \
    -p no:cacheprovider >"${vllm}pytest.log" 2>&1 &
  runs[$vllm]=$!
done
for vllm in "${!runs[@]}"; do
  wait "${runs[$vllm]}" || status=$?
  cat "${vllm}pytest.log"
done
exit $status

#!/usr/bin/env bash
# Sets everything up, then runs every test: GoogleTest and lit through CTest, and pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

tools/setup.sh --dev
status=0
ctest --test-dir build --parallel "$(nproc)" --output-on-failure --no-tests=error || status=$?
build/venv/bin/python -m pytest || status=$?
exit $status

#!/usr/bin/env bash
# Sets everything up, then compiles Llama 3's attention and checks the kernel against the reference.
set -euo pipefail
cd "$(dirname "$0")/.."

tools/setup.sh
set -x
build/bin/treadle compile examples/llama3.attn -o build/llama3.ptx
build/bin/treadle verify examples/llama3.attn

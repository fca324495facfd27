#!/usr/bin/env bash
# Builds crowdnms, runs the GPU tests and benchmark, and writes the results to a file named after
# the card. It uses no network, so install first: torch, torchvision, scikit-build-core, pybind11,
# cmake, pytest and pytest-xdist.
# Usage: benchmarks/gpu.sh [RESULTS_FOLDER [CANDIDATES.npz]]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
results=$(realpath -m "${1:-$root/benchmarks/results}")
frames=${2:+$(realpath "$2")}
card=$(python -c 'import torch; print(torch.cuda.get_device_name().replace(" ", "-"))')
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$results"

python -m pip install --quiet --no-index --no-build-isolation --no-deps --target "$work/site" "$root"
cd "$work"  # away from the source folder, which has no compiled extension
export PYTHONPATH="$work/site${PYTHONPATH:+:$PYTHONPATH}"
{
  # Several processes, since compiling the kernels takes most of the time.
  status=0
  python -u -m pytest -v -n 6 -p no:cacheprovider "$root/tests/kernels/test_gpu.py" || status=$?
  python "$root/benchmarks/gpu.py" ${frames:+"$frames"}
  exit $status
} 2>&1 | tee "$results/$card.txt"

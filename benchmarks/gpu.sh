#!/usr/bin/env bash
# Builds crowdnms, runs the GPU tests and benchmark, and writes the results to a file named after
# the card. It uses no network, so install first: torch, torchvision, scikit-build-core, pybind11,
# cmake and pytest.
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
  # One process for each method, since compiling the kernels takes most of the time.
  pids=()
  for chosen in greedy soft adaptive noh ma- "not (greedy or soft or adaptive or noh or ma-)"; do
    python -m pytest -q -p no:cacheprovider "$root/tests/test_gpu.py" -k "$chosen" &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do wait "$pid"; done
  python "$root/benchmarks/gpu.py" ${frames:+"$frames"}
} 2>&1 | tee "$results/$card.txt"

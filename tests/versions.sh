#!/usr/bin/env bash
# Runs tests on other versions of PyTorch and Python. It needs micromamba, and downloads gigabytes.
#   tests/versions.sh too-old|oldest-torch|newest-torch|newest-python|free-threaded FOLDER [PYTEST ARGUMENTS...]
set -euo pipefail
cd "$(dirname "$0")/.."
which=$1 folder=$(realpath -m "$2")  # micromamba takes a path without a slash for a name
shift 2

core=(tests/{agent,attach/test_harmless.py,judge/test_replay.py,heap,journal,peak/test_peak.py,process/test_fork.py,proof,test_layout.py,test_series.py,test_warm_starts.py} tests/api/test_{questions,steps}.py tests/snapshot/test_pythons_holders.py)
all=("${core[@]}" tests/{judge/test_needed.py,collector,ode,snapshot,supervisor,api/test_exhaustion.py} tests/test_{autograd,pytest_plugin}.py)
with_torch=(debugpy hypothesis numpy pytest-cov pytorch-lightning torchdiffeq)
for_all=("${with_torch[@]}" accelerate fastapi gymnasium hydra-core joblib libcst matplotlib ray transformers uvicorn)
case $which in
  oldest-torch) conda=(python=3.12 'pytorch=2.5.1=cpu*') pip=("${for_all[@]}") tests=("${all[@]}") ;;
  newest-torch) conda=(python=3.12) pip=(torch "${for_all[@]}") tests=("${all[@]}") ;;
  newest-python) conda=(python=3.14 'pytorch=2.10.0=cpu*') pip=("${with_torch[@]}") tests=("${core[@]}") ;;
  free-threaded) conda=(python=3.14 python-freethreading) pip=() tests=(tests/heap/free_threaded.py) ;;
  too-old) conda=(python=3.11 'pytorch=2.1.2=cpu*' 'numpy<2') pip=(pytest==7.1.3 pluggy==1.0.0) tests=(tests/process/too_old.py) ;;
  *) echo "the first argument is too-old, oldest-torch, newest-torch, newest-python or free-threaded" >&2; exit 2 ;;
esac
[ -d "$folder" ] || micromamba create -y -q -p "$folder" -c conda-forge pip "${conda[@]}"
"$folder/bin/python" -m pip install -q "${pip[@]}" pytest pytest-timeout pytest-xdist -e .

unset PYTHONDONTWRITEBYTECODE
"$folder/bin/python" -m pytest -n auto --dist worksteal "$@" "${tests[@]}"

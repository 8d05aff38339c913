#!/usr/bin/env bash
# Runs the PyTorch tests on other versions of PyTorch and Python. It needs micromamba, and downloads gigabytes.
#   tests/versions.sh oldest|newest FOLDER [PYTEST ARGUMENTS...]
set -euo pipefail
cd "$(dirname "$0")/.."
which=$1 folder=$2
shift 2

case $which in
  oldest) conda=(python=3.13 'pytorch=2.9.1=cpu*') pip=() ;;
  newest) conda=(python=3.12) pip=(torch) ;;
  *) echo "the first argument is oldest or newest" >&2; exit 2 ;;
esac
[ -d "$folder" ] || micromamba create -y -q -p "$folder" -c conda-forge pip "${conda[@]}"
"$folder/bin/python" -m pip install -q "${pip[@]}" numpy hypothesis pytest pytest-cov pytest-timeout pytest-xdist \
  pytorch-lightning torchdiffeq -e .
"$folder/bin/python" -c 'import sys, torch; print("torch", torch.__version__, "on Python", sys.version.split()[0])'

unset PYTHONDONTWRITEBYTECODE
"$folder/bin/python" -m pytest -n auto --maxprocesses 4 "$@" \
  tests/test_{autograd,collect,exhaustion,faults,generated,heap,kinds,loops,ode,processes,program,proof}.py \
  tests/test_{pytest_plugin,questions,steps}.py

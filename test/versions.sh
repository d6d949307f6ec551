#!/usr/bin/env bash
# Runs the value tests with the versions that the TPU images of Kaggle and Colab have.
#
#     test/versions.sh [kaggle | colab] [pytest's arguments]
#
# It builds each environment once, in build/versions/, and needs python3.12 and python3.13 from PATH
# or pyenv. PYTHON_KAGGLE and PYTHON_COLAB name others. Each environment takes about 8 GB.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD

declare -A python=([kaggle]=3.12 [colab]=3.13)
# Kaggle's jax is newer than MULTICPU can use, so 0.7.1 stands in for it.
declare -A image=(
  [kaggle]="torch==2.8.0 torch_xla==2.8.0 jax==0.7.1 jaxlib==0.7.1"
  [colab]="torch==2.9.0 torch_xla==2.9.0 jax==0.7.2 jaxlib==0.7.2"
)
declare -A libtpu=([kaggle]=0.0.17 [colab]=0.0.21.1)
value_tests=(
  test/backend/test_{collectives,objects,differential,random,schedule,spmd}.py
  test/backend/test_{repeats,observers,threads}.py test/multicpu/test_multicpu_cache.py
  test/data test/device
  test/faults/test_{out_of_memory,stuck_device,status,flight_record}.py
  test/integrations/test_{accelerate,accelerate_loaders,accelerate_training,trainer,generation}.py
  test/integrations/test_lightning_{trainer,fabric}.py
  test/project/test_versions.py
)

find_python() {
  local given=PYTHON_${1^^} version=${python[$1]} candidate
  for candidate in ${!given:-} "python$version" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python; do
    if "$candidate" -c "" 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "Expected python$version for $1, but found none. Set $given to one." >&2
  return 1
}

check() (
  name=$1 folder=$root/build/versions/$1
  shift
  unset PYTHONPATH
  bin=$folder/venv/bin
  if [[ ! -x $bin/python ]]; then
    found=$(find_python "$name")
    "$found" -m venv "$folder/venv"
  fi
  # shellcheck disable=SC2086
  "$bin/python" -m pip install -q ${image[$name]} -r examples/requirements.txt \
    "$(grep ^lightning== requirements-dev.txt)" "$(grep ^peft== requirements-dev.txt)" \
    expecttest hypothesis pytest pytest-xdist
  "$bin/python" -m pip install -q --no-deps --upgrade --target "$folder/venv/for-tests/torchdata" \
    "$(grep -o 'torchdata==[0-9.]*' Makefile)"
  "$bin/python" -m pip install -q "libtpu==${libtpu[$name]}" ||
    echo "libtpu could not be installed, so this environment lacks that part of $name's image." >&2

  # A copy, so that the build leaves the checkout alone and the tests import the installed package.
  rm -rf "$folder/source"
  mkdir "$folder/source"
  git ls-files -z --cached --others --exclude-standard |
    tar -c --null --ignore-failed-read -T - | tar -x -C "$folder/source"
  cd "$folder/source"
  kept() { "$bin/python" -m pip freeze | grep -E '^(torch|torch.xla|libtpu|jax|jaxlib)=='; }
  before=$(kept)
  "$bin/python" -m pip install -q ".[cpu]"
  if ! diff <(echo "$before") <(kept); then
    echo "Installing the package replaced these packages of $name's image." >&2
    exit 1
  fi
  rm -r torch_xla_ext build
  # The images have a torch without CUDA. With triton, torch 2.8 starts compiler processes on import.
  "$bin/python" -m pip uninstall -qy triton 2>/dev/null

  libdir=$("$bin/python" -c "import sysconfig; print(sysconfig.get_config_var('LIBDIR'))")
  export LD_LIBRARY_PATH=$libdir PATH=$bin:$PATH PJRT_DEVICE=MULTICPU TPU_SKIP_MDS_QUERY=1
  if (($#)); then
    python -m pytest "$@"
  else
    xlax check
    if [[ $name == kaggle ]]; then  # docs/tpu.md lists this limit of torch_xla 2.8.
      value_tests+=(--deselect test/backend/test_spmd.py::test_a_checkpoint_loads_into_another_sharding)
      value_tests+=(--deselect test/device/test_spmd_checkpoints.py)
    fi
    python -m pytest -n 2 --dist loadfile "${value_tests[@]}"
    # The notebook runs pip without an index, and this build of torch requires triton.
    # shellcheck disable=SC2086
    python -m pip install -q ${image[$name]}
    python -m pytest -m slow test/project/test_notebook.py
  fi
)

if [[ ${1:-} == kaggle || ${1:-} == colab ]]; then
  check "$@"
else
  check kaggle "$@"
  check colab "$@"
fi

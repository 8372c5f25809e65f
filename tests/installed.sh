#!/usr/bin/env bash
# Installs the package outside the checkout, and runs a study and the guides there.
# With no argument it builds a wheel; otherwise give what pip should install, such as git+file://$PWD.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

if [ $# -eq 0 ]; then
  mkdir source
  git -C "$root" ls-files -z | tar -C "$root" --null -T - -c | tar -x -C source
  "$root/.venv/bin/python" -m pip wheel --quiet --no-deps ./source
  rm -r source
  set -- "$work"/fourierdg-*.whl
fi

# The dependencies are borrowed from .venv, because they take gigabytes. Its editable fourierdg is not.
"$root/.venv/bin/python" -m venv env
libraries='import sysconfig; print(sysconfig.get_path("purelib"))'
env/bin/python -m pip install --quiet --no-deps "$1"
"$root/.venv/bin/python" -c "$libraries" >"$(env/bin/python -c "$libraries")/borrowed.pth"
env/bin/python -c "import fourierdg; assert fourierdg.__file__.startswith('$work/env')"

env/bin/fourierdg reproduce --epochs 2 --seeds 1
grep -q 'Other reference runs' reports/local/report.html
for guide in "$root"/nbs/guides/*.ipynb; do
  env/bin/python -m papermill --no-progress-bar "$guide" executed.ipynb
done
echo "Passed: the installed package ran the demo and the guides."

#!/usr/bin/env bash
# Installs the lowest versions that settings.ini allows, and runs a short demo with them.
# torch and torchvision take gigabytes, so they are borrowed from .venv (or $VENV) unless --all is given.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${VENV:-$root/.venv}/bin/python
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

"$python" -m venv env
"$python" - "$root/settings.ini" >lowest.txt <<'PYTHON'
import configparser, sys

settings = configparser.ConfigParser()
settings.read(sys.argv[1])
print("\n".join(settings["DEFAULT"]["requirements"].replace(">=", "==").split()))
PYTHON

if [ "${1:-}" != --all ]; then
  sed -i.bak -E '/^torch(vision)?==/d' lowest.txt
  # Links to those two and to what torch needs, so that pip finds them installed and nothing else of .venv is seen.
  "$python" - "$(env/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')" <<'PYTHON'
import sys
from importlib import metadata
from pathlib import Path

for found in metadata.distributions():
    if found.name.lower().startswith(("torch", "triton", "nvidia", "cuda")):
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (link := Path(sys.argv[1], top)).exists():
                link.symlink_to(found.locate_file(top))
PYTHON
fi

mkdir source
git -C "$root" ls-files -z | tar -C "$root" --null -T - -c | tar -x -C source
env/bin/python -m pip install --quiet --no-compile --requirement lowest.txt ./source pytest hypothesis
env/bin/python -m pip check

export FOURIERDG_DATA=$work/data
env/bin/fourierdg --help >/dev/null
env/bin/fourierdg data demo
env/bin/fourierdg reproduce --epochs 2 --seeds 1
test -s reports/local/report.html
env/bin/python -m pytest --quiet source/tests/test_{images,cache}.py
env/bin/python -m pytest --quiet source/tests/test_benchmarks.py -k 'download or server or google'
echo "Passed: the lowest versions ran the demo."

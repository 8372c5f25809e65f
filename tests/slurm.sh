#!/usr/bin/env bash
# Runs the demo study through a one-node Slurm on loopback, and pre-empts one job on the way.
# Needs root, and Debian's slurmctld, slurmd, slurm-client and munge. `make test` doesn't run it.
# Arguments go to `fourierdg reproduce`, as in: tests/slurm.sh --seeds 1
set -euo pipefail
bin=${VENV:-$(cd "$(dirname "$0")/.." && pwd)/.venv}/bin
temporary_directory=$(mktemp -d)
chmod 755 "$temporary_directory"
export SLURM_CONF=$temporary_directory/slurm.conf
trap 'scancel --me || true; kill $(jobs -p) 2>/dev/null; wait; rm -rf "$temporary_directory"' EXIT

host=$(hostname -s)
mkdir "$temporary_directory/state" "$temporary_directory/spool"
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=$host(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmctldPort=16817
SlurmdPort=16818
SlurmUser=root
AuthInfo=socket=$temporary_directory/munge.socket,cred_expire=10
StateSaveLocation=$temporary_directory/state
SlurmdSpoolDir=$temporary_directory/spool
SlurmctldPidFile=$temporary_directory/slurmctld.pid
SlurmdPidFile=$temporary_directory/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
MpiDefault=none
NodeName=$host NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=ALL Default=YES State=UP
END
mungekey --create --keyfile "$temporary_directory/munge.key"
munged --foreground --force --key-file "$temporary_directory/munge.key" --socket "$temporary_directory/munge.socket" \
  --pid-file "$temporary_directory/munge.pid" --seed-file "$temporary_directory/munge.seed" 2>"$temporary_directory/munge.log" &
sleep 1
slurmctld -D 2>"$temporary_directory/slurmctld.log" &
slurmd -D 2>"$temporary_directory/slurmd.log" &

wait_until() {
  for _ in $(seq 600); do eval "$1" >/dev/null 2>&1 && return; sleep 0.5; done
  echo "timed out waiting for: $1" >&2
  tail "$temporary_directory"/*.log >&2
  return 1
}
wait_until 'sinfo -h | grep idle'

OMP_NUM_THREADS=1 "$bin/fourierdg" reproduce demo --slurm --workers 2 --sbatch time=4:00:00 --out "$temporary_directory/out" "$@" >"$temporary_directory/stdout" &
study_pid=$!
wait_until "ls $temporary_directory/out/checkpoints/demo-sam-*.safetensors"
job=$(squeue -h -t running -o %i | head -n 1)
scontrol show job "$job" | grep TimeLimit=04:00:00
scancel --signal=USR2 "$job" # what Slurm sends before it pre-empts; submitit then requeues
wait_until "scontrol show job $job | grep Restarts=1"
wait "$study_pid"

cat "$temporary_directory/stdout"
grep -q ' 0 left' "$temporary_directory/stdout"
grep -h 'resumes at step' "$temporary_directory"/out/slurm/*.err
duplicates=$(cat "$temporary_directory"/out/slurm/*.err | grep 'on source validation' | cut -d: -f1 | sort | uniq -d)
[ -z "$duplicates" ]
"$bin/fourierdg" reproduce mgfa-overhead --data demo --slurm --out "$temporary_directory/new/out" 2>&1 | grep 'Submitted Slurm'
ls "$temporary_directory/new/out/exhibits/overhead-demo.json"
echo "Passed: job $job was requeued, a run resumed, none was trained twice, and the timing ran as a job."

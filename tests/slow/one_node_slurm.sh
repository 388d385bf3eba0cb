#!/usr/bin/env bash
# Runs a command with a private one-node Slurm on loopback, and stops that Slurm afterwards. Needs root, and:
#     apt-get install slurmctld slurmd slurm-client munge
# Jobs in the partition "urgent" pre-empt those in "main".
set -euo pipefail
for program in mungekey munged slurmctld slurmd sbatch; do
    command -v "$program" >/dev/null || { echo "$program is missing: see the top of $0" >&2; exit 1; }
done

# Slurm listens on the address of the host's name, so take the name localhost, in a namespace of our own.
if [ "$(hostname)" != localhost ]; then
    exec unshare --uts bash -c 'hostname localhost && exec "$@"' - "$0" "$@"
fi

dir=$(mktemp -d)
chmod 755 "$dir"
mkdir "$dir/state" "$dir/spool"
export SLURM_CONF=$dir/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmctldPort=16817
SlurmdPort=16818
AuthInfo=socket=$dir/munge.socket,cred_expire=5
SlurmUser=root
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
KillWait=5
MaxArraySize=2
NodeName=node NodeHostname=localhost CPUs=2 RealMemory=8000
PartitionName=main Nodes=node Default=YES PriorityTier=1
PartitionName=urgent Nodes=node PriorityTier=2 PreemptMode=OFF
CONF

daemons=()
stop() {
    timeout 10 scancel --me || true
    kill "${daemons[@]}" || true
    wait
    rm -rf "$dir"
}
trap stop EXIT
mungekey --create --keyfile "$dir/munge.key"
munged --foreground --force --key-file "$dir/munge.key" --socket "$dir/munge.socket" --pid-file "$dir/munge.pid" \
    --seed-file "$dir/munge.seed" &>"$dir/munged.log" &
daemons+=($!)
sleep 1
slurmctld -D &>"$dir/slurmctld.log" &
daemons+=($!)
slurmd -D -N node &>"$dir/slurmd.log" &
daemons+=($!)

for _ in $(seq 30); do
    if [ "$(sinfo --noheader --partition main --format %t 2>/dev/null)" = idle ]; then
        "$@"
        exit
    fi
    sleep 1
done
tail "$dir"/*.log >&2
echo "Slurm did not start" >&2
exit 1

#!/usr/bin/env bash
# Runs a command with a temporary Slurm cluster: munge, slurmctld and the nodes n1 and n2, on the loopback interface.
# Usage: tests/slurm.sh COMMAND...      Requires root, and installs any missing Debian packages.
set -euo pipefail
PATH=$PATH:/usr/sbin
"$(dirname "$0")/debian.sh" munge slurmctld slurmd slurm-client

cluster_directory=$(mktemp -d)
chmod 755 "$cluster_directory"
export SLURM_CONF=$cluster_directory/slurm.conf
stop_cluster() {
  scancel --user "$(id -un)" 2>/dev/null || true
  for _ in {1..40}; do [[ $(squeue --noheader 2>/dev/null) ]] && sleep 0.5; done
  for daemon in n1 n2 slurmctld munge; do kill "$(cat "$cluster_directory/$daemon.pid")" || true; done 2>/dev/null
  sleep 1
  rm -rf "$cluster_directory"
}
trap stop_cluster EXIT

read -r controller_port n1_port n2_port < <(python3 -c '
import socket
servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
print(*(server.getsockname()[1] for server in servers))')
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=$controller_port
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
# A requeued job waits until its old credential has expired.
AuthInfo=socket=$cluster_directory/munge.socket,cred_expire=5
StateSaveLocation=$cluster_directory/state
SlurmdSpoolDir=$cluster_directory/%n
SlurmctldPidFile=$cluster_directory/slurmctld.pid
SlurmdPidFile=$cluster_directory/%n.pid
SlurmctldLogFile=$cluster_directory/slurmctld.log
SlurmdLogFile=$cluster_directory/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
MaxArraySize=5
SlurmdTimeout=10
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
NodeName=n1 NodeAddr=127.0.0.1 NodeHostname=$(hostname -s) Port=$n1_port CPUs=2 RealMemory=16000
NodeName=n2 NodeAddr=127.0.0.1 NodeHostname=$(hostname -s) Port=$n2_port CPUs=2 RealMemory=16000
PartitionName=all Nodes=n1,n2 Default=YES GraceTime=20
PartitionName=urgent Nodes=n1,n2 PriorityTier=2 MaxTime=10
CONF
mkdir "$cluster_directory"/{state,n1,n2}
head -c 128 /dev/urandom >"$cluster_directory/munge.key"
chmod 600 "$cluster_directory/munge.key"
munged --force --key-file "$cluster_directory/munge.key" --socket "$cluster_directory/munge.socket" \
  --pid-file "$cluster_directory/munge.pid" --log-file "$cluster_directory/munge.log" \
  --seed-file "$cluster_directory/munge.seed"
slurmctld
slurmd -N n1
slurmd -N n2
for attempt in {1..60}; do
  [[ $(sinfo --noheader --partition all --states idle --format %D) == 2 ]] && break
  ((attempt < 60)) || { tail "$cluster_directory"/*.log >&2 && exit 1; }
  sleep 0.5
done

KHUMBU_TEST_SLURM=$cluster_directory "$@"

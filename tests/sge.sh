#!/usr/bin/env bash
# Runs a command with a temporary Grid Engine cluster. Its daemons listen on all addresses, so they and the command run
# in a separate network namespace.
# Usage: tests/sge.sh COMMAND...      Requires root, and installs any missing Debian packages.
set -euo pipefail
binary_directory=/usr/lib/gridengine
data_directory=/usr/share/gridengine
"$(dirname "$0")/debian.sh" gridengine-{master,exec,client} iproute2
if [[ ! ${KHUMBU_TEST_SGE:-} ]]; then
  KHUMBU_TEST_SGE=$(mktemp -d) exec unshare --net --uts "$0" "$@"
fi
ip link set lo up
hostname localhost

export SGE_ROOT=$KHUMBU_TEST_SGE SGE_CELL=default SGE_QMASTER_PORT=6444 SGE_EXECD_PORT=6445
stop_cluster() {
  kill -KILL "$(cat "$SGE_ROOT/qmaster/qmaster.pid")" "$(cat "$SGE_ROOT/execd/localhost/execd.pid")" || true
  rm -rf "$SGE_ROOT"
}
trap stop_cluster EXIT
mkdir -p "$SGE_ROOT"/{default/common,spooldb,qmaster/job_scripts,execd}
ln -s /var/lib/gridengine/{bin,lib,util,utilbin} "$SGE_ROOT"
echo localhost >"$SGE_ROOT/default/common/act_qmaster"
common_substitutions="s|/var/spool/gridengine|$SGE_ROOT|; s|sgeadmin|none|"
sed "$common_substitutions" $data_directory/default-bootstrap >"$SGE_ROOT/default/common/bootstrap"
sed -e "$common_substitutions" -e "/^min_[ug]id/s/1000/0/; /^max_aj_tasks/s/75000/4/" \
  -e "/^load_report_time/s/40/02/; /^login_shells/s/bash.*/none/" \
  $data_directory/default-configuration >"$SGE_ROOT/configuration"
{
  $binary_directory/spoolinit berkeleydb libspoolb "$SGE_ROOT/spooldb" init
  $binary_directory/spooldefaults configuration "$SGE_ROOT/configuration"
  $binary_directory/spooldefaults complexes $data_directory/util/resources/centry
  $binary_directory/spooldefaults usersets $data_directory/util/resources/usersets
  $binary_directory/spooldefaults managers root
  $binary_directory/sge_qmaster
  for _ in {1..60}; do qconf -sh && break || sleep 0.5; done
  qconf -as localhost
  qconf -ssconf | sed '/^schedule_interval/s/ .*/ 0:0:1/' >"$SGE_ROOT/scheduler"
  qconf -Msconf "$SGE_ROOT/scheduler"
  qconf -sq | sed -e '/^qname/s/ .*/ all.q/; /^hostlist/s/ .*/ localhost/; /^slots/s/ .*/ 4/' \
    -e '/^\(load_thresholds\|pe_list\)/s/ .*/ NONE/' >"$SGE_ROOT/queue"
  qconf -Aq "$SGE_ROOT/queue"
  $binary_directory/sge_execd
} >"$SGE_ROOT/setup.log" 2>&1 || { cat "$SGE_ROOT/setup.log" >&2 && exit 1; }

"$@"

"""A real SLURM of two nodes, on this machine and in a network namespace of its own.

Each node has four pretend GPUs. A job in the partition `urgent` preempts those in `main`.
"""

import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tests.pipeline.launcher import wait_for

PROGRAMS = "slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip"
ISOLATE = "unshare", "--net", "--uts"
# getaddrinfo ignores a family whose only address is 127.0.0.1.
NETWORK = "hostname localhost; ip link set lo up; ip address add 127.0.0.9/8 dev lo"
SETTINGS = """\
ClusterName=bringup
SlurmUser=root
SlurmctldHost=localhost
AuthInfo=socket={home}/munge,cred_expire=10
StateSaveLocation={home}
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/%n.pid
SlurmdSpoolDir={home}/%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,requeue_delay=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=3
GresTypes=gpu
NodeName=node[1-2] NodeAddr=127.0.0.1 NodeHostname=localhost Port=[7001-7002] CPUs=4 \\
    RealMemory=65536 Gres=gpu:4
PartitionName=DEFAULT Nodes=ALL State=UP
PartitionName=main Default=YES
PartitionName=urgent PriorityTier=2 PreemptMode=OFF
PartitionName=paused State=DOWN
"""


class Cluster:
    def __init__(self, home, holder):
        self.enter = ["nsenter", f"--target={holder}", "--net", "--uts"]
        self.env = {"SLURM_CONF": str(home / "slurm.conf")}

    def __call__(self, *command):
        env = os.environ | self.env
        return subprocess.run(
            [*self.enter, *command], env=env, capture_output=True, text=True
        ).stdout

    def jobs(self, columns="%i %T"):
        return [row.split() for row in self("squeue", "-h", "-o", columns).splitlines()]

    def empty(self):
        self("scancel", "--user=root")
        wait_for(lambda: not self.jobs())


@contextmanager
def slurm_cluster():
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        pytest.skip(f"SLURM cannot start without {', '.join(missing)}")
    if os.getuid() or subprocess.run([*ISOLATE, "true"], capture_output=True).returncode:
        pytest.skip("SLURM cannot start without root, and the right to make namespaces")
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def daemon(*command, **options):
            process = stack.enter_context(subprocess.Popen(command, **options))
            stack.callback(_end, process)
            return process

        holder = daemon(*ISOLATE, "sh", "-ec", f"{NETWORK}; echo; exec sleep infinity", stdout=-1)
        holder.stdout.readline()
        cluster = Cluster(home, holder.pid)
        _configure(home)
        options = {"env": os.environ | cluster.env, "stderr": subprocess.STDOUT}
        options["stdout"] = stack.enter_context((home / "log").open("w"))
        files = (f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed"))
        daemon("munged", "--foreground", "--force", f"--socket={home}/munge", *files, **options)
        wait_for((home / "munge").exists)
        daemon(*cluster.enter, "slurmctld", "-D", **options)
        for node in "node1", "node2":
            (home / node).mkdir()
            daemon(*cluster.enter, "slurmd", "-D", "-N", node, **options)
        try:
            wait_for(lambda: cluster("sinfo", "-h", "-p", "main", "-o", "%D %t") == "2 idle\n", 60)
        except AssertionError:
            pytest.skip(f"SLURM did not start: {(home / 'log').read_text()[-500:]}")
        stack.callback(cluster.empty)
        yield cluster


def _configure(home):
    home.chmod(0o755)
    (home / "slurm.conf").write_text(SETTINGS.format(home=home))
    (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (home / "gres.conf").write_text("Name=gpu File=/dev/null,/dev/zero,/dev/full,/dev/random\n")
    (home / "munge.key").write_bytes(os.urandom(128))
    (home / "munge.key").chmod(0o600)


def _end(process):
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(5)
    process.kill()

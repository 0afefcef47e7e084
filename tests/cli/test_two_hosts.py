"""Trainers and service on two hosts: network namespaces that reach only each other, over TCP."""

import contextlib
import os
import re
import signal
from pathlib import Path

import pytest

ADDRESSES = {"a": "192.0.2.1", "b": "192.0.2.2"}
TRAINER = "train-moe --steps 3 --print-every 1"


class Hosts:
    def __init__(self, shell):
        self.shell = shell
        self.spaces = {host: f"muonshard-{os.getpid()}-{host}" for host in ADDRESSES}

    def on(self, host):
        """A command prefix. Ranks tell nodes apart by host name, so that is private too."""
        names = Path("names").resolve()
        rename = f"sh -c 'hostname {host} && mount --bind {names} /etc/hosts && exec \"$@\"' sh"
        return f"ip netns exec {self.spaces[host]} unshare --uts --mount {rename}"

    def connect(self):
        a, b = self.spaces.values()
        self.shell.output(f"ip -n {a} link add wire type veth peer name wire netns {b}")
        for host, space in self.spaces.items():
            self.shell.output(
                f"ip -n {space} address add {ADDRESSES[host]}/24 dev wire\n"
                f"ip -n {space} link set wire up; ip -n {space} link set lo up"
            )
        names = "".join(f"{address} {host}\n" for host, address in ADDRESSES.items())
        Path("names").write_text(f"127.0.0.1 localhost\n{names}")
        Path("hosts").write_text(f"{ADDRESSES['a']} slots=2\n{ADDRESSES['b']} slots=1\n")
        Path("remote").write_text(f'#!/bin/sh\nshift\nexec {self.on("b")} sh -c "$*"\n')
        Path("remote").chmod(0o755)

    def launch(self, arguments, service="--services 1"):
        return f"{self.on('a')} launch/hostfile hosts --interface wire {service} {arguments}"

    def bytes_to_service(self):
        (link,) = self.shell.json(f"ip -n {self.spaces['b']} -json -stats link show wire")
        return link["stats64"]["rx"]["bytes"]

    def processes(self, host):
        return self.shell.run(f"ip netns pids {self.spaces[host]}").stdout.split()

    def programs(self):
        pids = ",".join(self.processes("a") + self.processes("b"))
        return self.shell.run(f"ps -o comm= -p {pids}").stdout.split() if pids else []

    def remove(self):
        for host, space in self.spaces.items():
            for pid in self.processes(host):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            self.shell.run(f"ip netns delete {space}")


@pytest.fixture
def hosts(namespaces, shell, monkeypatch, request):
    pair = Hosts(shell)
    request.addfinalizer(pair.remove)
    for space in pair.spaces.values():
        shell.output(f"ip netns add {space}")
    pair.connect()
    for agent in ("OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent"):  # Open MPI 4 and 5
        monkeypatch.setenv(agent, str(Path("remote").resolve()))
    monkeypatch.setenv("OMPI_MCA_btl", "self,vader,tcp")
    return pair


def test_a_service_on_another_host_trains_as_the_embedded_optimizer_does(shell, hosts):
    apart = shell.output(hosts.launch(TRAINER))
    embedded = shell.output(f"launch/local-mpirun -n 2 {TRAINER}")
    losses = re.findall(r"loss (\S+)", apart)
    assert len(losses) == 4 and losses == re.findall(r"loss (\S+)", embedded)
    received_megabytes = float(re.search(r"2 +service +\S+ +\S+ +\S+ +(\S+)", apart)[1])
    assert hosts.bytes_to_service() / 1e6 > received_megabytes - 0.1 > 1


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two processors")
def test_each_host_serves_its_own_experts_on_its_spare_cores(shell, hosts):
    Path("hosts").write_text("\n".join(ADDRESSES.values()))
    bench = "muonshard bench --shape 8x256x512 --ep 2 --early --delay --steps 2 --json"
    run = shell.json(hosts.launch(bench, "--cpu-service"))
    owners = [(rank["service"], rank["matrices"]) for rank in run["ranks"]]
    assert owners == [(False, 0), (False, 0), (True, 4), (True, 4)]
    assert hosts.bytes_to_service() < 256 * 512 * 4

    trainer = f"{TRAINER} --early"
    losses = re.findall(r"loss (\S+)", shell.output(hosts.launch(trainer, "--cpu-service")))
    embedded = shell.output(f"launch/local-mpirun -n 2 {TRAINER}")
    assert len(losses) == 4 and losses == re.findall(r"loss (\S+)", embedded)


@pytest.mark.parametrize("order", ["aab", "bba", "aba"])
def test_the_last_slots_of_the_file_serve(shell, hosts, show, order):
    Path("hosts").write_text("\n".join(order))
    show("$(hostname)")
    output = shell.output(hosts.launch("./show train"))
    expected = [f"{order[0]}<train>", f"{order[1]}<train>", f"{order[2]}<serve>"]
    assert sorted(output.splitlines()) == sorted(expected)


def test_a_host_may_have_several_names_and_gets_the_variables_that_are_named(shell, hosts, show):
    Path("hosts").write_text("\n".join(["localhost", "b", "a", *ADDRESSES.values()]))
    Path("remote").write_text(Path("remote").read_text().replace("exec", "exec env -u HF_HOME", 1))
    show("$(hostname) $HF_HOME")
    output = shell.output("HF_HOME=x " + hosts.launch("--env=HF_HOME ./show", service=""))
    assert sorted(output.splitlines()) == [f"{host} x<>" for host in "aaabb"]


def test_python_trainers_on_both_hosts_stop_together_and_resume(shell, hosts):
    Path("hosts").write_text("b\na slots=2\n")  # so MPI numbers the service between the trainers
    trainer = "python tests/cli/loader_trainer.py --steps 30"
    command = hosts.launch(f"{trainer} --checkpoint saved")
    job = shell.start(command)
    shell.wait_for(lambda: "step 1 " in job.log.read_text(), job)
    job.send_signal(signal.SIGUSR1)
    assert job.wait(120) == 0 and "saved after" in job.log.read_text(), job.log.read_text()
    resumed = shell.output(command)
    embedded = shell.output(f"launch/local-mpirun -n 2 {trainer}")
    assert "resumed after" in resumed
    assert re.findall("weights .*", resumed) == [re.search("weights .*", embedded)[0]]


def test_a_link_cut_in_mid_step_ends_both_hosts_with_the_cause(shell, hosts):
    # The first step's 32 MB of gradients then take half a minute, so the cut falls inside it.
    shell.output(
        f"tc -n {hosts.spaces['a']} qdisc add dev wire root tbf rate 8mbit burst 64k latency 50ms"
    )
    job = shell.start(
        hosts.launch("--serve-option --timeout=4 muonshard bench --shape 32x256x1024 --timeout 4")
    )
    shell.wait_for(lambda: hosts.bytes_to_service() > 300e3, job)
    shell.output(f"ip -n {hosts.spaces['b']} link set wire down")
    shell.wait_for(lambda: "muonshard" not in hosts.programs())
    shell.wait_for(
        lambda: "muon_step: no answer within 4 s from rank 2" in job.log.read_text(), job
    )

    # mpirun and its daemon wait for each other until TCP gives up, by default a quarter of an hour.
    for space in hosts.spaces.values():
        shell.output(f"ip netns exec {space} sysctl net.ipv4.tcp_retries2=1")
    assert job.wait(60) != 0
    shell.wait_for(lambda: not hosts.programs())

"""A real Ray, on loopback."""

import os
import socket
import sys
from unittest import mock

import pytest
import torch
from tuning_support import command, product, rogue_family

import torch_tvm_backend
from torch_tvm_backend.cache import inventory
from torch_tvm_backend.dispatch.search import cluster
from torch_tvm_backend.dispatch.search.budget import setup_for
from torch_tvm_backend.dispatch.search.isolation import Interrupted
from torch_tvm_backend.ir.target import Target
from torch_tvm_backend.toolchain.machine import target_for

GPUS = torch.cuda.device_count() or 2  # without any, Ray still hands out GPUs in name


@pytest.fixture
def ray(monkeypatch, tmp_path):
    # With this off Ray takes the loopback address, instead of asking the route to an outside host for its own.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("KILLED_ONCE", str(tmp_path / "killed"))
    monkeypatch.setenv("PYTHONPATH", ":".join(filter(None, sys.path)))
    ray = pytest.importorskip("ray")
    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER
    # Even with the dashboard and the statistics off, that process asks the clouds' metadata servers where it is.
    monkeypatch.setattr(ray._private.node.Node, "start_api_server", lambda *_, **__: None)
    return ray


@pytest.fixture
def address(ray):
    """Of a cluster that this process has not joined."""
    size = {"num_cpus": torch.get_num_threads(), "num_gpus": GPUS, "object_store_memory": 2**27}
    nodes = pytest.importorskip("ray.cluster_utils").Cluster()
    nodes.add_node(include_dashboard=False, **size)
    yield nodes.address
    nodes.shutdown()


@pytest.mark.slow
def test_a_killed_ray_worker_costs_nothing(address, tmp_path, device):
    function, x, w = product()
    arguments = x.to(device), w.to(device)
    with rogue_family("slow", "killed", "wrong"):
        report = torch_tvm_backend.warmup(function, arguments, options={"cache_dir": tmp_path}, ray=address)
    (record,) = inventory.records(tmp_path)
    assert (tmp_path / "killed").exists() and record.effort == "full" and len(report.failures) == 1
    assert [trial.config["how"] for trial in record.trials if trial.us] == ["slow", "killed"]


@pytest.mark.gpu
def test_a_candidate_that_faults_a_ray_workers_gpu_costs_only_itself(address, tmp_path):
    function, x, w = product()
    with rogue_family("slower", "fault", "slow"):
        options = {"cache_dir": tmp_path, "strict": True}
        report = torch_tvm_backend.warmup(function, (x.cuda(), w.cuda()), options=options, ray=address)
    (record,) = inventory.records(tmp_path)
    assert [trial.config["how"] for trial in record.trials if trial.us] == ["slower", "slow"]
    assert len(report.failures) == 1 and "CUDA error" in report.failures[0]


def test_each_gpu_gets_one_worker_that_has_it_to_itself(ray, address, tmp_path):
    class Probe:
        def gpus(self):
            return os.environ["CUDA_VISIBLE_DEVICES"]

    setup = setup_for(torch.device("cuda", 0), Target("cuda", "card", "sm_90", 132, 232448), tmp_path)
    with cluster.connected(address):
        actors = [ray.remote(Probe).options(**worker._resources).remote() for worker in cluster.workers(setup)]
        given = ray.get([actor.gpus.remote() for actor in actors], timeout=100)
    assert sorted(given) == sorted(map(str, range(GPUS)))


def test_a_cluster_that_is_in_use_is_reported(ray, address, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "SLOW_START_SECONDS", 0.1)
    monkeypatch.setattr(cluster, "_GRACE_SECONDS", 0)
    monkeypatch.setattr(cluster, "log", log := mock.Mock())
    cpu = torch.device("cpu")
    with cluster.connected(address):
        with cluster.connected(address):  # the caller's own connection stays open
            ray.get(ray.util.placement_group([{"CPU": 1}]).ready(), timeout=100)
        (worker,) = cluster.workers(setup_for(cpu, target_for(cpu), tmp_path))
        for _ in range(2):
            with pytest.raises(Interrupted, match="no answer"):
                worker.start(1)
    log.warning.assert_called_once_with(mock.ANY, "a node's CPUs")


def test_an_address_where_no_ray_answers_is_refused(ray, capsys, monkeypatch):
    monkeypatch.setattr(cluster, "JOIN_SECONDS", 4)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        status, _, err = command(capsys, "warmup", "stem7x7", "--ray", f"127.0.0.1:{mute.getsockname()[1]}")
    assert status == 2 and "cannot join Ray at 127.0.0.1:" in err and "no answer in 4 s" in err


def test_without_ray_the_message_says_how_to_get_it(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    status, _, err = command(capsys, "warmup", "stem7x7", "--ray", "auto")
    assert status == 2 and "pip install ray" in err

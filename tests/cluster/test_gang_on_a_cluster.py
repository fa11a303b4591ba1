"""GangJob on hosts of their own."""

import shutil

import pytest
from support.gang_lab import GangContract, prepare
from support.images import build_image
from support.ray_site import RaySite
from support.training_lab import told


class OnACluster(GangContract):
    def test_each_group_runs_on_the_hosts_that_it_names(self, site):
        groups = "{'a': group(2, nodelist='node3'), 'b': group(nodelist='node[2-3]', exclude='node3')}"
        prepare(site, f"group(), {groups}", "meet('a0', 'a1', 'b0')")
        site.manager()
        assert [told(site, f"0.{name}")["host"] for name in ("a0", "a1", "b0")] == ["node3", "node3", "node2"]

    @pytest.mark.slow
    @pytest.mark.timeout(900)
    def test_the_actor_learner_recipe_learns_although_a_generator_is_killed(self, site):
        super().test_the_actor_learner_recipe_learns_although_a_generator_is_killed(site)


class TestSlurm(OnACluster):
    def test_the_partitions_decide_how_many_nodes_a_gang_takes(self, site):
        prepare(site, "group(), {'a': group(3, gpu=2)}, rqmt={'gpu_mem': 24}", "meet('a0', 'a1', 'a2')")
        site.manager()
        (rqmt,) = site.submissions("GangJob")
        assert (rqmt["nodes"], rqmt["gpu"], rqmt["partition"]) == (2, 4, "gpu-24g")
        seen = [told(site, f"0.a{number}") for number in range(3)]
        assert len({(one["host"], gpu) for one in seen for gpu in one["CUDA_VISIBLE_DEVICES"].split(",")}) == 6
        assert {one["NCCL_NET"] for one in seen} == {"RoCE"}

    def test_one_group_runs_in_an_image_and_the_others_outside(self, site, tmp_path):
        shutil.copy(build_image(tmp_path, "tiny"), site.path)
        say = 'echo "$FROM_IMAGE/$UPHILL_GROUP/$CUDA_VISIBLE_DEVICES" >"$0/seen"; : >"$1/told.inside"'
        command = f"['sh', '-c', {say!r}, GangJob.OUT_DIR, {str(site.path)!r}]"
        script = "meet('outside0'); wait_for('inside')"
        groups = f"{{'outside': group(gpu=1), 'inside': WorkerGroup({command}, gpu=1, image='tiny.sif')}}"
        prepare(site, f"group(), {groups}", script)
        site.manager()
        outside = told(site, "0.outside0")
        image, name, gpu = (site / "output/out/seen").read_text().strip().split("/")
        assert (image, name, "FROM_IMAGE" in outside) == ("tiny", "inside", False)
        assert int(gpu) != int(outside["CUDA_VISIBLE_DEVICES"])


class TestRay(OnACluster):
    @pytest.fixture
    def site(self, tmp_path):
        yield from RaySite.for_test(tmp_path)

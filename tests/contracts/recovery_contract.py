"""What recovery does on every engine. A subclass supplies the fixture `site`."""

import pytest
from support.training_lab import log, prepare, runs, submissions, told

AT_ONCE = "recover=Recovery(after=0)"


class RecoveryContract:
    @pytest.mark.every_engine
    def test_a_failed_rank_restarts_all_from_the_checkpoint_in_the_same_allocation(self, site):
        script = """
        RUN or save(5)
        meet()
        if RUN == 0:
            sys.exit(3) if RANK == 1 else forever()
        tell(f"generation{RANK}", generation=runtime.rendezvous().generation)
        """
        prepare(site, f"nodes=2, {AT_ONCE}", script)
        site.manager()
        before, after = ([told(site, f"{run}.{rank}") for rank in (0, 1)] for run in (0, 1))
        assert [seen["UPHILL_RESUME"] for seen in before + after] == ["0", "0", "1", "1"]
        assert all(seen["UPHILL_LAST_CHECKPOINT"].endswith("/output/checkpoints/step-5") for seen in after)
        assert before[0]["MASTER_PORT"] != after[0]["MASTER_PORT"] == after[1]["MASTER_PORT"]
        assert [seen["host"] for seen in before] == [seen["host"] for seen in after]
        assert [told(site, f"generation{rank}")["generation"] for rank in (0, 1)] == [1, 1]
        assert before[0]["UPHILL_RUN_ID"] == after[1]["UPHILL_RUN_ID"] == after[1]["WANDB_RUN_ID"]
        assert len(submissions(site)) == 1
        assert "exited with status 3 (see log.run.1.rank1). Restarting in the same allocation." in log(site)

    def test_a_failure_at_the_same_step_ends_after_the_retries_with_the_first_traceback(self, site):
        script = """
        save(5)
        meet()
        if RANK == 1:
            raise ValueError("bad batch at step 7")
        forever()
        """
        prepare(site, "nodes=2, recover=Recovery(retries=2, after=0)", script)
        output = site.manager(status=1)
        assert "ValueError: bad batch at step 7" in output
        assert (runs(site), len(submissions(site))) == (3, 1)
        assert (site.job("TrainingJob") / "error.run.1").exists()

    def test_a_hang_dumps_every_ranks_stack_and_restarts(self, site):
        script = """
        def stuck_in_a_collective():
            runtime.report_progress(7)
            forever()
        meet()
        if RUN == 0:
            stuck_in_a_collective()
        """
        prepare(site, "nodes=2, recover=Recovery(after=0, hang_timeout=2)", script)
        site.manager()
        assert "it hung: it stayed at step 7 for more than 2 s" in log(site)
        assert all("in stuck_in_a_collective" in log(site, f".rank{rank}") for rank in (0, 1))
        assert len(submissions(site)) == 1

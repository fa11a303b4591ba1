"""Async configs run until each of them waits, and tell whether time alone will wake one."""

import asyncio

import pytest

from sisyphus.model.async_configs import AsyncConfigs


@pytest.fixture
def configs():
    yield (configs := AsyncConfigs())
    configs.close()


def test_a_config_runs_until_it_waits_and_goes_on_when_it_is_woken(configs):
    woken, reached = asyncio.Event(), []

    async def config():
        for _ in range(100):
            await asyncio.sleep(0)
        reached.append("the wait")
        await asyncio.gather(woken.wait(), woken.wait())
        reached.append("the end")

    configs.start(config())
    assert (reached, configs.unfinished, configs.sleeping) == (["the wait"], True, False)
    woken.set()
    configs.advance()
    assert (reached, configs.unfinished) == (["the wait", "the end"], False)


def test_a_config_sleeps_only_while_its_timer_is_set(configs):
    woken = asyncio.Event()

    async def config():
        await asyncio.wait_for(woken.wait(), timeout=3600)
        await asyncio.Event().wait()

    configs.start(config())
    assert configs.sleeping
    woken.set()
    configs.advance()
    assert configs.unfinished and not configs.sleeping


def test_closing_waits_for_a_config_to_tidy_up(configs):
    tidied = []

    async def config():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            tidied.append(True)

    configs.start(config())
    configs.close()
    assert tidied

import asyncio

import pytest

from rankd.api.admission import LargeLane, SmallLane


@pytest.mark.parametrize("lane", [SmallLane, LargeLane])
def test_a_request_that_fails_or_is_cancelled_holds_up_no_other(lane):
    async def run():
        admission, never = lane(60), asyncio.Event()

        async def work(k):
            await asyncio.sleep(0)
            if k % 4 == 1:
                raise ValueError(k)
            if k % 4 == 2:
                asyncio.get_running_loop().call_soon(tasks[k].cancel)
                await never.wait()
            return k

        tasks = [asyncio.create_task(admission.run(lambda k=k: work(k))) for k in range(40)]
        await asyncio.sleep(0)
        for task in tasks[3::4]:  # while they wait
            task.cancel()
        return await asyncio.gather(*tasks, return_exceptions=True)

    results = asyncio.run(run())
    assert list(map(type, results)) == [int, ValueError, asyncio.CancelledError, asyncio.CancelledError] * 10
    assert results[::4] == list(range(0, 40, 4))

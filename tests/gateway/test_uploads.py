import asyncio

from gateway.errors import Overloaded
from gateway.uploads import Uploads


def test_past_the_budget_the_largest_upload_is_dropped_and_its_room_is_free_again():
    async def run():
        uploads = Uploads(max_bytes=100)

        async def upload(size):
            try:
                async with uploads.holding() as charge:
                    charge(size)
                    await asyncio.sleep(0.01)
            except Overloaded:
                return "dropped"
            return "kept"

        return [await asyncio.gather(*map(upload, sizes)) for sizes in ([30, 60, 20, 1], [100])]

    assert asyncio.run(run()) == [["kept", "dropped", "kept", "kept"], ["kept"]]

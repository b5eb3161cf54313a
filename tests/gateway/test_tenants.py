import asyncio
from hashlib import sha256

from gateway.errors import Overloaded
from gateway.tenants import Tenants, cache_scope
from gateway.uploads import Uploads


def scope(keys, key, salt="", shared=False):
    return cache_scope(Tenants(keys, shared).identify({"x-api-key": key}), salt)


def test_a_scope_goes_by_the_key_and_not_by_its_place():
    assert scope("ab", "a") == scope("cba", "a") != scope("ba", "b")


def test_no_salt_gives_another_keys_scope():
    theirs = scope("a", "a")
    salts = ["", "a", theirs, Tenants("a", False).identify({"x-api-key": "a"})]
    scopes = {scope(keys, "b", salt) for keys in ("", "b") for salt in salts}
    assert len(scopes) == 8 and theirs not in scopes
    assert theirs not in (salts[-1], sha256(b"a").hexdigest())


def test_without_keys_or_with_shared_ones_a_stored_disk_tier_still_hits():
    for salt, stored in (("", ""), ("pepper", sha256(b"pepper").hexdigest())):
        assert scope("", "any", salt) == scope("ab", "b", salt, shared=True) == stored
    assert Tenants("ab", shared=True).count == Tenants("aa", shared=False).count == 1


def test_the_tenant_that_holds_the_most_loses_an_upload():
    uploads = Uploads(max_bytes=100)

    async def is_kept(tenant, size):
        try:
            async with uploads.holding(tenant) as charge:
                charge(size)
                await asyncio.sleep(0.01)
        except Overloaded:
            return False
        return True

    async def run():
        return await asyncio.gather(*map(is_kept, "aaab", (20, 30, 20, 40)))

    assert asyncio.run(run()) == [True, False, True, True]

import pytest

from verifier_svc.speculation.accounts import Account


def test_a_saving_is_by_the_token_so_that_steps_with_many_count_for_more():
    account = Account(step_ns=1)
    for _ in range(500):
        account.record_saving(-1, 1)
        account.record_saving(3, 7)
    assert account.saving == pytest.approx(2 / 8, abs=0.02)

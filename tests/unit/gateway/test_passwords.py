"""A user's password can be guessed only a few times a second, and its clients still get in."""

import pytest

from meshmq_node.base.context import Clock, InlineWorker
from meshmq_node.gateway.security import hashing, passwords

STEP_S = 0.01
AT_ONCE, PER_S = 5, 2


class Logins(InlineWorker):
    """Checks ann's passwords under a simulated clock, and counts the hashes computed."""

    def __init__(self):
        self.clock, self.hashes = Clock(), 0
        self.passwords = passwords.Passwords(self, self.clock, b"key")

    def submit(self, work, done):
        self.hashes += 1
        done(work())

    def start(self, password, source="here", client="", user="ann", stored="hash of right"):
        """Returns a list that will get the result, and the seconds that it took."""
        answer, since = [], self.clock.now
        self.passwords.check(
            passwords.Claimant("shop", user, source, "mqtt", client),
            (stored,) if isinstance(stored, str) else stored or (),
            password,
            lambda result: answer.extend((result, round(self.clock.now - since, 1))),
        )
        return answer

    def finish(self, *answers):
        self.passwords.step()
        while not all(answers):
            self.clock.now += STEP_S
            self.passwords.step()
        return [tuple(each) for each in answers]

    def one(self, *given, **more):
        return self.finish(self.start(*given, **more))[0]

    def flood(self, count=3000, **more):
        return [self.start(f"guess {at}", **{"client": f"c{at}"} | more) for at in range(count)]


@pytest.fixture
def logins(monkeypatch):
    monkeypatch.setattr(hashing, "verify", lambda stored, given: stored == f"hash of {given}")
    return Logins()


@pytest.mark.parametrize("sources", [1, 500])
@pytest.mark.parametrize("is_known", [False, True])
def test_few_guesses_are_checked_from_however_many_addresses(logins, sources, is_known):
    if is_known:
        logins.one("right", "the owner's")
    answers = [logins.start(f"guess {at}", f"s{at % sources}", f"c{at}") for at in range(3000)]
    checked = [seconds for result, seconds in logins.finish(*answers) if result is not None]
    assert AT_ONCE <= len(checked) <= AT_ONCE + PER_S * max(checked) + 1
    assert logins.hashes <= (1 if is_known else len(checked))


def test_the_right_password_earns_a_guesser_no_quick_answer(logins):
    logins.one("right", "the owner's")
    logins.flood(100)
    assert logins.one("right")[0] is None


def test_those_who_have_logged_in_before_do_not_wait_for_a_guesser(logins):
    logins.one("right", "here", "till")
    logins.one("right", "elsewhere", "till")
    logins.flood(source="outside")
    assert logins.one("right", "elsewhere", "a new till") == (True, 0)
    logins.flood(source="here")
    assert logins.one("right", "here", "till") == (True, 0)


def test_a_known_clients_id_is_good_for_one_guess(logins):
    logins.one("right", client="till")
    answers = logins.finish(*logins.flood(100, client="till"))
    assert sum(each == (False, 0.2) for each in answers) == 1 + AT_ONCE


def test_a_newcomer_and_other_users_get_their_turns(logins):
    logins.flood(source="outside")
    assert logins.one("his", user="bob", stored="hash of his") == (True, 0)
    result, seconds = logins.one("right")
    assert result and seconds <= 1


def test_clients_with_an_old_password_use_up_nothing(logins):
    logins.one("right", "elsewhere")
    stale = [logins.start("old", client=f"c{at}") for at in range(500)]
    assert logins.one("right") == (True, 0)
    assert set(logins.finish(*stale)) == {(False, 0.2)}


def test_a_password_that_was_wrong_is_taken_once_it_is_right(logins):
    logins.passwords.learn("the operator's", "old")
    assert logins.one("new", stored="the operator's")[0] is False
    logins.passwords.learn("the operator's", "new")
    logins.flood(AT_ONCE, stored="the operator's")
    assert logins.one("new", stored="the operator's")[0] is True


def test_many_clients_of_one_user_cost_one_hash_and_no_wait(logins):
    answers = logins.finish(*(logins.start("right", client=f"c{at}") for at in range(1000)))
    assert (set(answers), logins.hashes) == ({(True, 0)}, 1)


def test_two_passwords_that_overlap_cost_a_guesser_the_same_allowance(logins):
    both = "hash of new", "hash of old"
    assert [logins.one(each, stored=both)[0] for each in ("old", "wrong", "new")] == [
        True,
        False,
        True,
    ]
    assert logins.passwords.hash_of("old", both) == "hash of old"
    assert (logins.one("old", stored=both), logins.hashes) == ((True, 0), 3)
    assert logins.one("old", stored=both[:1])[0] is False
    checked = [
        each for each in logins.finish(*logins.flood(100, stored=both)) if each[0] is not None
    ]
    assert len(checked) <= AT_ONCE + PER_S * max(seconds for _, seconds in checked) + 1


def test_a_name_that_does_not_exist_fails_no_sooner(logins):
    assert logins.one("wrong", user="nobody", stored=None) == logins.one("wrong")

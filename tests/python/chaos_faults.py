"""The faults of a chaos job, each with what the rules say must follow from it.

A fault logs itself, strikes, and returns when the job has settled. It raises `UnfitError`, before
it does anything, if the job has too few ranks or the wrong layout for it.
"""

import contextlib
import itertools
import time
from signal import SIGCONT, SIGSTOP

from chaos_job import PAUSE, BrokenRuleError


class UnfitError(Exception):
    pass


class Faults:
    def __init__(self, job, random):
        self.job, self.random, self.deadline = job, random, job.settings.deadline

    def strike(self, weights):
        """One of the named faults that fits, by its weight. Returns False if none does."""
        weights = dict(weights)
        while weights:
            (self.kind,) = self.random.choices(list(weights), list(weights.values()))
            with contextlib.suppress(UnfitError):
                getattr(self, self.kind)()
                return True
            del weights[self.kind]
        return False

    def bring_back(self):
        """Some of the absent ranks, at once. The last of them may be new to the job."""
        if absent := self._absent():
            self._return(self.random.sample(absent, self.random.randint(1, len(absent))))

    def bring_all_back(self):
        self._return([rank for rank in self._absent() if rank < self.job.settings.world])

    # Deaths

    def kill(self):
        (victim,) = self._victims(dead=1)
        with self._striking(timed=True):
            self.job.kill(victim)
        self.job.settle()

    def kill_two(self):
        victims = self._victims(dead=2)
        with self._striking(may_drop=2, timed=True):
            for victim in victims:
                self.job.kill(victim)
        self.job.settle()

    def kill_during_recovery(self):
        first, second = self._victims(dead=2)
        with self._striking(may_drop=2, timed=True):
            self.job.kill(first)
            self._sleep_about(0.001, 0.3)
            self.job.kill(second)
        self.job.settle()

    def kill_newcomer(self):
        rank = self._choice(self._absent())
        with self._striking(timed=True, only_if_admitted=rank):
            self.job.kill(self._joining(rank))
        self.job.settle()

    def kill_during_join(self):
        rank, (victim,) = self._choice(self._absent()), self._victims(dead=1)
        with self._striking(timed=True):
            self._joining(rank)
            self.job.kill(victim)
        self.job.settle()

    def kill_and_restart_at_once(self):
        (victim,) = self._victims(dead=1)
        with self._striking(timed=True):
            self.job.kill(victim)
            self._sleep_about(0.001, 0.1)
            self.job.start(victim.rank)
        self.job.settle()

    # Stops

    def short_stop(self):
        victim = self._choice(self.job.members)
        with self._striking(may_drop=0):
            self.job.send(victim, SIGSTOP)
        time.sleep(self.random.uniform(0, self.deadline / 3))
        self.job.send(victim, SIGCONT)
        self.job.settle()

    def stop_until_the_vote(self):
        (victim,) = self._victims(silent=1)
        with self._striking():
            self.job.send(victim, SIGSTOP)
        time.sleep(self.deadline + self.random.uniform(-0.2, 3.5))
        self.job.send(victim, SIGCONT)
        self.job.settle(doubtful=[victim])

    def long_stop(self):
        (victim,) = self._victims(silent=1)
        with self._striking():
            self.job.send(victim, SIGSTOP)
        self._vote_out_and_wake(victim)

    def stop_until_replaced(self):
        (victim,) = self._victims(silent=1)
        with self._striking():
            self.job.send(victim, SIGSTOP)
        self._vote_out_and_wake(victim, replace=True)

    def stop_then_kill(self):
        (victim,) = self._victims(silent=1)
        with self._striking():
            self.job.send(victim, SIGSTOP)
        time.sleep(self.random.uniform(0, self.deadline + 2))
        self.job.kill(victim)
        self.job.settle()

    def stop_one_kill_another(self):
        dead, silent = self._victims(dead=1, silent=1)
        strikes = [lambda: self.job.kill(dead), lambda: self.job.send(silent, SIGSTOP)]
        self.random.shuffle(strikes)
        with self._striking(may_drop=2):
            strikes[0]()
            self._sleep_about(0.001, 0.3)
            strikes[1]()
        self._vote_out_and_wake(silent)

    def stop_newcomer(self):
        rank = self._choice(self._absent())
        if not self._can_go_on(silent=1, newcomers=1):
            raise UnfitError
        with self._striking():
            newcomer = self._joining(rank)
            self.job.send(newcomer, SIGSTOP)
        self.job.expel(newcomer)
        time.sleep(self.deadline)
        self.job.settle()
        self.job.members.append(newcomer)
        self.job.send(newcomer, SIGCONT)
        self.job.settle(doubtful=[newcomer])

    # Partitions

    def partition(self):
        self._cut_off_a_minority(keeps_store=True)

    def partition_from_the_store_too(self):
        self._cut_off_a_minority(keeps_store=False)

    def partition_that_heals(self):
        hosts, far = self._side(lambda count: self._can_go_on(silent=count))
        with self._striking(may_drop=len(far)):
            self.job.network.cut(hosts, self.random.choice([hosts, []]))
        time.sleep(self.random.uniform(0.1, self.deadline + 4))
        self.job.network.heal()
        self.job.log.write("heal")
        self.job.settle(doubtful=far)

    def partition_and_kill(self):
        hosts, far = self._side(lambda count: self._can_go_on(dead=1, silent=count))
        victim = self._choice([member for member in self.job.members if member not in far])
        with self._striking(may_drop=2):
            self.job.network.cut(hosts, self.random.choice([hosts, []]))
        time.sleep(self.random.uniform(0, self.deadline + 3))
        self.job.kill(victim)
        self._lose_side(far)

    def broken_link(self):
        """Two ranks reach all others but not each other, so exactly one of them must go."""
        if self.job.network is None or self.job.settings.ranks_per_host > 1:
            raise UnfitError
        if not self._can_go_on(silent=1):
            raise UnfitError
        ends = self.random.sample(self.job.members, 2)
        with self._striking():
            self.job.network.cut_link(*(end.rank for end in ends))
        self.job.settle(doubtful=ends)
        if sum(end in self.job.members for end in ends) != 1:
            raise BrokenRuleError("wrong stop: a broken link has cost both of its ends")
        self.job.network.heal()
        self.job.log.write("heal")

    def restart_the_first_ranks_behind_a_partition(self):
        """The job has outgrown them, and they are enough to start another, which they must not."""
        settings = self.job.settings
        self._return(range(settings.world, settings.world + settings.spare_ranks))
        far = [member for member in self.job.members if member.rank < settings.world]
        with self._striking():
            self.job.network.cut({settings.host(member.rank) for member in far}, [])
        self.job.expel(*far)
        self.job.settle()
        self.job.await_ending(far, "stopped")
        self.job.await_ending([self.job.start(member.rank) for member in far], "stopped")
        self._lose_side([])

    # Faults after which every rank must stop

    def kill_below_min_ranks(self):
        left = self.job.settings.min_ranks - 1
        if left == 0:
            raise UnfitError
        with self._striking(may_drop=len(self.job.members) - left):
            for victim in self.random.sample(self.job.members, len(self.job.members) - left):
                self.job.kill(victim)
        self.job.await_ending(self.job.members, "stopped")

    def stop_half(self):
        size = len(self.job.members)
        if size < 2:
            raise UnfitError
        victims = self.random.sample(self.job.members, (size + 1) // 2)
        with self._striking():
            for victim in victims:
                self.job.send(victim, SIGSTOP)
        self.job.expel(*victims)
        self.job.await_ending(self.job.members, "stopped")
        if size % 2 == 0:  # the sleepers are no majority either
            for victim in victims:
                self.job.send(victim, SIGCONT)
            self.job.await_ending(victims, "stopped")

    def even_split(self):
        hosts, _ = self._side(lambda count: 2 * count == len(self.job.members))
        with self._striking():
            self.job.network.cut(hosts, self.random.choice([hosts, []]))
        self.job.await_ending(self.job.members, "stopped")

    def majority_loses_the_store(self):
        size = len(self.job.members)
        hosts, _ = self._side(lambda count: size < 2 * count < 2 * size)
        with self._striking():
            self.job.network.cut(hosts, hosts)
        self.job.await_ending(self.job.members, "stopped")

    def _can_go_on(self, dead=0, silent=0, newcomers=0):
        """The rule: at least `min_ranks`, and a majority of those that are not proven dead."""
        voters = len(self.job.members) + newcomers - dead
        return voters - silent >= self.job.settings.min_ranks and 2 * (voters - silent) > voters

    def _victims(self, dead=0, silent=0):
        if not self._can_go_on(dead, silent):
            raise UnfitError
        victims = self.random.sample(self.job.members, dead + silent)
        lowest = min(self.job.members, key=lambda member: member.rank)
        if lowest not in victims and self.random.random() < 0.25:  # it may have duties of its own
            victims[self.random.randrange(len(victims))] = lowest
        return victims

    def _side(self, fits):
        """Some hosts and their members, such that the number of members `fits`."""
        if self.job.network is None:
            raise UnfitError
        host = self.job.settings.host
        hosts = sorted({host(member.rank) for member in self.job.members})
        sides = [
            (side, [member for member in self.job.members if host(member.rank) in side])
            for size in range(1, len(hosts))
            for side in itertools.combinations(hosts, size)
        ]
        return self._choice([(side, members) for side, members in sides if fits(len(members))])

    def _absent(self):
        present = {member.rank for member in self.job.members}
        ranks = range(self.job.settings.world + (self.random.random() < 0.2))
        return [rank for rank in ranks if rank not in present]

    def _choice(self, options):
        if not options:
            raise UnfitError
        return self.random.choice(options)

    def _sleep_about(self, least, most):
        """Each order of magnitude is as likely as the next."""
        time.sleep(least * (most / least) ** self.random.random())

    @contextlib.contextmanager
    def _striking(self, may_drop=1, **rules):
        """Mostly the ranks run with no pause meanwhile, so that the fault lands inside a step."""
        self.job.controls.pause = 0 if self.random.random() < 0.8 else PAUSE
        time.sleep(PAUSE + self.random.uniform(0, 0.02))
        self.job.log.write("fault", kind=self.kind, may_drop=may_drop, **rules)
        yield
        self.job.controls.pause = PAUSE

    def _return(self, ranks):
        self.job.log.write("return", kind="return", count=len(ranks), may_drop=0)
        for rank in ranks:
            self.job.start(rank)
        self.job.settle()

    def _joining(self, rank):
        """Starts a newcomer, and returns at some moment of its join."""
        newcomer = self.job.start(rank)
        time.sleep(self.random.uniform(0, 1.2 * self.job.join_seconds))
        return newcomer

    def _vote_out_and_wake(self, victim, replace=False):
        self.job.expel(victim)
        self.job.settle()
        if replace:
            self.job.start(victim.rank)
            self.job.settle()
        self.job.send(victim, SIGCONT)
        self.job.await_ending([victim], "stopped")
        self.job.settle()

    def _cut_off_a_minority(self, keeps_store):
        hosts, far = self._side(lambda count: self._can_go_on(silent=count))
        with self._striking():
            self.job.network.cut(hosts, [] if keeps_store else hosts)
        self._lose_side(far)

    def _lose_side(self, far):
        self.job.expel(*far)
        self.job.settle()
        if self.random.random() < 0.5:  # otherwise they come back to a job that has left them
            self.job.await_ending(far, "stopped")
        self.job.network.heal()
        self.job.log.write("heal")
        self.job.await_ending(far, "stopped")
        self.job.settle()

"""Faults in a chain. Two trainer ranks sync four engines over TCP, and one of those misbehaves at one message."""

import itertools
import os
import random
import signal

from tests.campaign import syncs
from tests.campaign.syncs import FAULTY, FIRST, HEALED, WARM, Child, Fault, Rollout

ENGINES = 4
STEPS = ["Relayed", "Relayed", "Relayed", "Relay", "Matches", "Arrived"]


def faults(seed):
    """`victim` is a position in the chain."""
    chance = random.Random(seed)
    kinds = list(itertools.product(STEPS, syncs.ON_MESSAGES))
    while True:
        for step, action in chance.sample(kinds, len(kinds)):
            position = chance.randrange(step == "Arrived", ENGINES - (step == "Relayed"))
            delta = chance.random() < 0.4
            yield Fault(
                position, step, action, skip=chance.randrange(2 if delta or step != "Relayed" else 8), delay=0,
                link="tcp", staged=chance.random() < 0.5, delta=delta, warm=True, standalone=False, idle=False,
                second_engine=True, operator=None,
            )  # fmt: skip


class Trial(syncs.Trial):
    def __init__(self, stack, folder, fault):
        self._folder, self._fault = folder, fault
        rollouts = [Rollout(stack, folder / str(number), fault, ranks=1) for number in range(ENGINES)]
        self.rollouts = sorted(rollouts, key=lambda rollout: rollout.handle.name)
        self._sync_alone(FIRST)
        handles = [rollout.handle for rollout in self.rollouts]
        self.trainers = [Child(stack, syncs.train, folder, rank, handles, fault) for rank in range(2)]
        for trainer in self.trainers:
            trainer.hear()

    def run(self):
        """Every other engine takes the update, and the victim either does or says that it has not."""
        fault, victim = self._fault, self.rollouts[self._fault.victim]
        others = [rollout for rollout in self.rollouts if rollout is not victim]
        (process,) = victim.ranks
        assert all(map(syncs.succeeded, self._sync(WARM)))
        process.tell("arm"), process.hear()

        outcomes = self._sync(FAULTY)
        has_fired = (self._folder / "fired").exists()  # on a busy machine, a chain may leave the victim out
        for rollout in others:
            assert rollout.serves() == FAULTY and not rollout.paused, outcomes
        is_updated = all(victim.handle.name not in outcome.failed for outcome in outcomes)
        if fault.action == "stop":
            os.kill(process.process.pid, signal.SIGCONT)
        if fault.action == "kill" or not has_fired:
            self._sync(HEALED)
        else:
            assert victim.serves() == FAULTY or not is_updated
            others.append(victim)
            self._heal()
        assert all(rollout.serves() == HEALED and not rollout.paused for rollout in others)
        if not has_fired:
            return "relays: the fault never came"
        return f"relays: {'all' if is_updated else 'all the others'} serve the new version"

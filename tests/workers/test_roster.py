"""Which worker gets a task."""

from loader_server.workers.roster import Assignment, Roster


def started(size):
    roster = Roster(size)
    for pid in range(1, size + 1):
        roster.add().pid = pid
    return roster


def give(roster, trainer, binding=None):
    assignment = Assignment(None, trainer, print, print, print, binding)
    worker = roster.choose(assignment) or roster.add()
    worker.pid = worker.pid or 100 + len(roster.workers)
    roster.assign(worker, assignment)
    return worker, assignment


def test_each_worker_gets_one_task_before_any_gets_its_second():
    roster, rooms = started(2), []
    while room := roster.room("a", None):
        rooms.append(room)
        give(roster, "a")
    assert rooms == [2, 1, 1, 1] and [len(worker.work) for worker in roster.workers] == [2, 2]


def test_a_hanging_trainer_holds_up_no_other_and_takes_no_more_workers():
    roster = started(2)
    for _ in range(3):
        give(roster, "hangs")
    _, behind = give(roster, "quick")
    assert not roster.room("quick", None) and roster.tick(0.1) == []
    assert roster.tick(1) == [behind]
    assert (roster.room("quick", None), roster.room("hangs", None)) == (2, 0)
    give(roster, "slow"), give(roster, "slow")
    roster.tick(5)
    assert roster.room("quick", None) == 2 and len(roster.workers) == 4


def test_a_trainer_that_is_quick_again_rejoins_the_others_and_the_extra_workers_go():
    roster = started(1)
    slow, _ = give(roster, "a")
    roster.tick(1)
    extra, _ = give(roster, "b")
    roster.answered(slow), roster.answered(extra)
    assert roster.tier("a") == 1 and slow is not extra
    roster.answered(give(roster, "a")[0])
    assert roster.tier("a") == 0 and roster.surplus(()) == []
    roster.tick(10)
    assert len(roster.surplus(())) == 1


def test_a_bound_worker_runs_nothing_else_and_goes_when_it_is_not_wanted():
    roster = started(1)
    first, _ = give(roster, "a", "epoch 0")
    assert roster.missing == 1 and (roster.room("a", "epoch 0"), roster.room("a", "epoch 1")) == (1, 0)
    roster.answered(first)
    second, _ = give(roster, "a", "epoch 1")
    roster.answered(second)
    assert second is not first and roster.choose(Assignment(None, "a", print, print)) is None
    roster.tick(2)
    assert roster.surplus({"epoch 1"}) == [first]


def test_idle_bound_workers_are_limited_in_number():
    roster = started(1)
    workers = [give(roster, "a", epoch)[0] for epoch in range(20)]
    for worker in workers:
        roster.answered(worker)
    assert roster.surplus(range(20)) == workers[:4]

"""Which worker gets a task."""

from loader_server.workers.balancer import Assignment, Balancer


def started(size):
    balancer = Balancer(size)
    for pid in range(1, size + 1):
        balancer.add().pid = pid
    return balancer


def give(balancer, trainer, binding=None):
    assignment = Assignment(None, trainer, print, print, print, binding)
    worker = balancer.choose(assignment) or balancer.add()
    worker.pid = worker.pid or 100 + len(balancer.workers)
    balancer.assign(worker, assignment)
    return worker, assignment


def test_each_worker_gets_one_task_before_any_gets_its_second():
    balancer, rooms = started(2), []
    while room := balancer.room("a", None):
        rooms.append(room)
        give(balancer, "a")
    assert rooms == [2, 1, 1, 1] and [len(worker.work) for worker in balancer.workers] == [2, 2]


def test_a_hanging_trainer_holds_up_no_other_and_takes_no_more_workers():
    balancer = started(2)
    for _ in range(3):
        give(balancer, "hangs")
    _, behind = give(balancer, "quick")
    assert not balancer.room("quick", None) and balancer.tick(0.1) == []
    assert balancer.tick(1) == [behind]
    assert (balancer.room("quick", None), balancer.room("hangs", None)) == (2, 0)
    give(balancer, "slow"), give(balancer, "slow")
    balancer.tick(5)
    assert balancer.room("quick", None) == 2 and len(balancer.workers) == 4


def test_a_trainer_that_is_quick_again_rejoins_the_others_and_the_extra_workers_go():
    balancer = started(1)
    slow, _ = give(balancer, "a")
    balancer.tick(1)
    extra, _ = give(balancer, "b")
    balancer.answered(slow), balancer.answered(extra)
    assert balancer.tier("a") == 1 and slow is not extra
    balancer.answered(give(balancer, "a")[0])
    assert balancer.tier("a") == 0 and balancer.surplus(()) == []
    balancer.tick(10)
    assert len(balancer.surplus(())) == 1


def test_a_bound_worker_runs_nothing_else_and_goes_when_it_is_not_wanted():
    balancer = started(1)
    first, _ = give(balancer, "a", "epoch 0")
    assert balancer.missing == 1 and (balancer.room("a", "epoch 0"), balancer.room("a", "epoch 1")) == (1, 0)
    balancer.answered(first)
    second, _ = give(balancer, "a", "epoch 1")
    balancer.answered(second)
    assert second is not first and balancer.choose(Assignment(None, "a", print, print)) is None
    balancer.tick(2)
    assert balancer.surplus({"epoch 1"}) == [first]


def test_idle_bound_workers_are_limited_in_number():
    balancer = started(1)
    workers = [give(balancer, "a", epoch)[0] for epoch in range(20)]
    for worker in workers:
        balancer.answered(worker)
    assert balancer.surplus(range(20)) == workers[:4]

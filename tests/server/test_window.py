"""What trainers at different places share, in a simulated epoch."""

from tests.server.simulation import SAMPLE_BYTES, Simulation

BATCH = 10
BATCH_BYTES = BATCH * SAMPLE_BYTES * 21 // 20  # With the window's bookkeeping.


def batches_made(window, timetables, batches=100):
    """Each timetable gives the tick at which its trainer takes each batch. All stay connected."""
    simulation = Simulation(window * BATCH_BYTES, size=batches * BATCH, checked=False)
    clients = [simulation.join() for _ in timetables]
    turns = [(tick, who, step) for who, ticks in enumerate(timetables) for step, tick in enumerate(ticks)]
    for _, who, step in sorted(turns):
        epoch, start = divmod(step * BATCH, simulation.size)
        number = simulation.ask(clients[who], range(start, start + BATCH), epoch)
        simulation.run()
        assert number in simulation.answers
        assert sum(chunk.size for chunk in simulation.chunks) <= window * BATCH_BYTES
    simulation.close()
    return simulation.made["train"] / BATCH


def forty_apart(batches):
    """Four trainers that connect together, and then fall 40 batches behind one another."""
    return [[0, *range(start + 1, start + batches)] for start in (0, 40, 80, 120)]


def test_four_trainers_40_apart_share_all_of_100_batches():
    assert batches_made(100, forty_apart(100)) == 100


def test_trainers_that_span_more_than_the_window_share_nearly_all_that_can_be():
    """They span 120 batches. The best is 1.5 times one trainer's work; dropping the oldest costs 4 times."""
    assert batches_made(100, forty_apart(600)) <= 1.55 * 600


def test_trainers_that_connect_late_find_the_start_kept_for_them():
    assert batches_made(100, [range(start, start + 200) for start in (0, 15, 30, 45)]) == 200


def test_a_trainer_beyond_the_window_has_its_samples_made_again():
    assert 150 < batches_made(10, [range(100), range(50, 150)]) < 200


def test_a_stopped_trainer_does_not_spoil_the_sharing_of_the_others():
    others = [range(start, start + 300) for start in (0, 3, 6)]
    assert batches_made(20, [*others, [0]]) == 300


def test_a_stopped_trainer_finds_its_next_batches_when_it_goes_on():
    assert batches_made(20, [range(300), [0, *range(1000, 1015)]]) == 300


def test_a_slow_trainer_costs_at_most_its_own_samples():
    fast = [range(start, start + 300) for start in (0, 2, 4)]
    assert batches_made(20, [*fast, range(0, 600, 10)]) <= 300 + 60


def test_sharing_goes_on_across_the_end_of_an_epoch():
    assert batches_made(30, [range(50), range(8, 58)], batches=10) == 50


def test_chunks_that_ranks_have_passed_do_not_pile_up():
    simulation = Simulation(100 * BATCH_BYTES, size=400 * BATCH, checked=False)
    ranks = [simulation.join() for _ in range(2)]
    for step in range(400):
        simulation.ask(ranks[step % 2], range(step * BATCH, (step + 1) * BATCH), 0)
        simulation.run()
    assert len(simulation.chunks) and sum(chunk.size for chunk in simulation.chunks) <= 52 * BATCH_BYTES
    simulation.close()

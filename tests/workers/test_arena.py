import itertools

from hypothesis import given
from hypothesis import strategies as st

from loader_server.workers.arena import NO_SLAB, Arena

PAGE, PAGES = 4096, 24
STEPS = st.tuples(
    st.sampled_from(["lend", "lend", "shrink", "take back", "give back"]), st.integers(0, 6 * PAGE)
)


def pages(ranges):
    return [page for start, stop in ranges for page in range(start // PAGE, stop // PAGE)]


@given(st.lists(STEPS, max_size=50))
def test_no_page_is_lent_twice_lost_or_given_up_while_lent(steps):
    arena, slabs, touched = Arena(PAGES * PAGE + 100), [], set()
    for step, number in steps:
        if step == "lend":
            lent = pages((slab.start, slab.stop) for slab in slabs)
            gaps = [
                len(list(run))
                for taken, run in itertools.groupby(range(PAGES), lent.__contains__)
                if not taken
            ]
            slabs.append(slab := arena.lend(number))
            assert number <= slab.stop - slab.start < number + PAGE or (
                slab == NO_SLAB and number > max(gaps, default=0) * PAGE
            )
        elif slabs and step != "give back":
            slab = slabs.pop(number % len(slabs))
            if step == "shrink":
                slabs.append(arena.shrink(slab, min(number, slab.stop - slab.start)))
            else:
                arena.take_back(slab)
        lent = pages((slab.start, slab.stop) for slab in slabs)
        touched |= set(lent)
        assert len(lent) == len(set(lent)) and touched <= set(range(PAGES))
        if step == "give back":
            spare, surplus = sorted(touched - set(lent)), set(pages(arena.take_surplus(number % 3 * PAGE)))
            touched -= surplus
            assert not surplus & set(lent) and len(touched - set(lent)) <= min(len(spare), number % 3)
    for slab in slabs:
        arena.take_back(slab)
    assert arena.lend(PAGES * PAGE) == slice(0, PAGES * PAGE)


def test_the_smallest_gap_that_fits_is_used():
    arena = Arena(PAGES * PAGE)
    slabs = [arena.lend(size * PAGE) for size in (3, 1, 2, 1, 1, 1)]
    for slab in slabs[::2]:
        arena.take_back(slab)
    assert [arena.lend(size * PAGE) for size in (2, 1, 3)] == [slabs[2], slabs[4], slabs[0]]

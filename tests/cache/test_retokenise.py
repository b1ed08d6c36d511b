from hypothesis import given
from hypothesis import strategies as st

from warmlm.cache.prefix_cache import PrefixCache
from warmlm.cache.retokenise import Edit, apply_edits, find_edits, move_positions
from warmlm.cache.rows import allocate

TOKENS = st.lists(st.integers(0, 2), min_size=1, max_size=14)
PIECES = [b"", b"a", b"b", b"ab", b"ba", b"aba", b" a", b" "]  # token 0 is a control token


def edits_for(prompt, replies, *cached):
    cache = PrefixCache(10**9, None, 0, needs_snapshots=False)
    for tokens in cached:
        cache.keep(tokens, lambda start, end: allocate(end - start, 0))
    return find_edits(prompt, replies, cache.roots, PIECES.__getitem__, drops_first_space=True)


@given(
    st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=8), min_size=1, max_size=3), st.lists(TOKENS, max_size=4)
)
def test_replies_are_respelled_as_they_were_sampled(replies, others):
    sampled, prompt, places = [0], [0], []
    for reply in replies:
        letters = [PIECES.index(bytes([letter])) for token in reply for letter in PIECES[token]]
        places.append(range(len(prompt), len(prompt) + len(letters)))
        sampled, prompt = [*sampled, *reply, 0], [*prompt, *letters, 0]
    prompt.append(5)
    edits = edits_for(prompt, places, sampled, *([1, *each] for each in others))
    assert apply_edits(prompt, edits) == [*sampled, 5]
    assert move_positions([0, len(prompt)], edits) == [0, len(sampled) + 1]


def test_only_replies_are_respelled():
    assert edits_for([0, 3, 0, 3], [range(3, 4)], [0, 1, 2, 0, 3]) == ()
    assert edits_for([0, 3, 0, 3], [range(1, 2)], [0, 1, 2, 0, 3]) == (Edit(1, 2, (1, 2)),)
    assert edits_for([1, 0, 2], [range(3)], [3]) == ()


def test_a_reply_may_have_lost_its_first_space_and_no_other():
    reply = [range(1, 2)]
    assert apply_edits([0, 3, 0], edits_for([0, 3, 0], reply, [0, 6, 2, 0])) == [0, 6, 2, 0]
    assert apply_edits([0, 3, 0], edits_for([0, 3, 0], reply, [0, 7, 3, 0])) == [0, 7, 3, 0]
    assert edits_for([0, 3, 0], reply, [0, 7, 6, 2, 0]) == ()
    assert edits_for([0, 4, 0], reply, [0, 2, 6, 0]) == ()

import random

from gateway.text.stop_strings import StopStrings


def test_the_text_ends_before_the_first_stop_and_no_part_of_one_shows():
    rng = random.Random(0)
    for _ in range(3000):
        stops = ["".join(rng.choices("abc", k=rng.randint(1, 5))) for _ in range(rng.randint(1, 3))]
        cutter, text, shown = StopStrings(stops), "", ""
        for _ in range(6):
            piece = "".join(rng.choices("abc", k=rng.randrange(4)))
            text += piece
            shown += cutter.add(piece, may_stop=True)
            starts = [text.index(stop) for stop in stops if stop in text]
            assert cutter.stopped == bool(starts)
            if starts:
                assert shown == text[: min(starts)]
                break
            unsure = [n for n in range(len(text) + 1) if any(s.startswith(text[n:]) for s in stops)]
            assert shown == text[: min(unsure)]
        else:
            assert shown + cutter.finish() == text


def test_a_stop_that_ended_too_early_does_not_count_later():
    cutter = StopStrings(["ab"])
    shown = [cutter.add("ab a", may_stop=False), cutter.add("bc", may_stop=True)]
    assert (shown, cutter.stopped) == (["ab ", ""], True)

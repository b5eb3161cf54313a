"""Finds what followed a text's last tokens before: in that text, or in others of its scope.

A text is a string with a character for each token, which Python searches and hashes quickly.
"""

from collections.abc import Iterable, Iterator, Sequence

from draftmesh.drafting.lru import LruTable


def spell(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


def match_ends(text: str, tail: str, sizes: Iterable[int]) -> dict[int, int]:
    """By size, shortest first: where the last n-gram of `tail` was last followed in `text`."""
    ends, end = {}, len(text) - 1
    for size in sizes:
        # A longer match is a shorter one too, so all these searches pass over the text once.
        if size > len(tail) or (start := text.rfind(tail[-size:], 0, end)) < 0:
            break
        end = ends[size] = start + size
    return ends


class NgramIndex:
    """A sequence's own text is searched as it is, so a long prompt costs nothing to index.

    Other texts' n-grams are in a table, with up to `kept` continuations each.
    """

    def __init__(
        self, sizes: Sequence[int], max_entries: int, kept: int = 1, prefer_newest: bool = True
    ) -> None:
        """`sizes` are the n-grams' lengths in the table, shortest first."""
        self.sizes, self.kept = sizes, kept
        self._prefer_newest, self._replaces = prefer_newest, prefer_newest and kept == 1
        self._table: LruTable[str] = LruTable(max_entries)

    def __len__(self) -> int:
        return len(self._table)

    def add(self, scope: int, tail: str, token: int) -> None:
        """Records that `token` has followed `tail`."""
        new = chr(token)
        for key in [(scope, tail[-size:]) for size in self.sizes if size <= len(tail)]:
            followers = new  # one string for all sizes, which saves memory
            if not self._replaces and (known := self._table.get(key)):
                ordered = new + known if self._prefer_newest else known + new
                followers = "".join(dict.fromkeys(ordered))[: self.kept]
            self._table.put(key, followers)

    def in_others(self, scope: int, tail: str) -> dict[int, str]:
        """By the size of each known n-gram that ends `tail`: its continuations, best first."""
        found = {}
        for size in self.sizes:
            if size > len(tail) or not (known := self._table.get((scope, tail[-size:]))):
                break  # a longer one would end with this one
            found[size] = known
        return found

    def in_text(self, text: str, ngram: str, end: int) -> Iterator[str]:
        """What follows each of the n-gram's occurrences in `text[:end]`, best first."""
        start, search = 0, text.rfind if self._prefer_newest else text.find
        while (found := search(ngram, start, end)) >= 0:
            yield text[found + len(ngram)]
            start, end = (0, found + len(ngram) - 1) if self._prefer_newest else (found + 1, end)

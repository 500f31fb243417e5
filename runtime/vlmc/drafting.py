"""Prompt lookup: guesses that an answer which repeats earlier text will go on repeating it."""

_KEY = 3  # tokens that index a place
_SHORTEST, _LONGEST = 3, 15  # with the row before them, these fill a row bucket or half of one
_MOST_EVIDENCE = 24


class Drafter:
    """A wrong guess costs time, so each one raises the length of match that the next one needs."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens  # the request's own list, which grows
        self._following: dict[tuple[int, ...], int] = {}
        self._indexed = _KEY
        self._evidence, self._length = _KEY, _SHORTEST

    def propose(self) -> list[int]:
        tokens = self._tokens
        for end in range(self._indexed, len(tokens)):
            self._following[tuple(tokens[end - _KEY : end])] = end
        self._indexed = max(self._indexed, len(tokens))
        place, needed = self._following.get(tuple(tokens[-_KEY:]), 0), self._evidence
        if place < needed or tokens[place - needed : place] != tokens[-needed:]:
            return []
        return tokens[place : place + self._length]

    def learn(self, proposed: int, accepted: int) -> None:
        if accepted == proposed:
            self._evidence, self._length = _KEY, min(2 * self._length + 1, _LONGEST)
        else:
            self._length = _SHORTEST
            if not accepted:
                self._evidence = min(self._evidence + 1, _MOST_EVIDENCE)

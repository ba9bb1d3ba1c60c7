"""Loads that come back to what a server has computed, and one that never does."""

from dynamo_mm.bench.content import Part, RandomContent
from dynamo_mm.bench.plan import LoadPlan, Message, Query, User, ask

_DOCUMENT_WORDS = 4000
_PHOTO_SIZE = (600, 400)
_CONVERSATIONS, _TURNS, _OPENING_WORDS = 8, 10, 1500


def _about(content: RandomContent, *parts: Part, max_tokens: int = 4) -> Query:
    return ask([*parts, content.text(8)], max_tokens)


def document(content: RandomContent) -> LoadPlan:
    asked = _about(content, content.text(_DOCUMENT_WORDS))
    return LoadPlan([User([asked])], brief=_about(content))


def known_document(content: RandomContent) -> LoadPlan:
    return _after_restart(content, content.text(_DOCUMENT_WORDS))


def known_photo(content: RandomContent) -> LoadPlan:
    return _after_restart(content, content.image(_PHOTO_SIZE))


def _after_restart(content: RandomContent, known: Part) -> LoadPlan:
    """The new server's very first request is another question about it."""
    first, again = (LoadPlan([User([_about(content, known)])]) for _ in range(2))
    return LoadPlan(again.users, primer=first, brief=_about(content), upset="reopen")


def conversations(content: RandomContent) -> LoadPlan:
    """They take turns, and end with about 2,000 tokens each. Their first turns count too."""
    latest = [_about(content, content.text(_OPENING_WORDS)) for _ in range(_CONVERSATIONS)]
    requests = list(latest)
    for _ in range(_TURNS - 1):
        latest = [Query(each.messages + _turn(content), each.max_tokens) for each in latest]
        requests += latest
    return LoadPlan([User(requests)], brief=_about(content))


def _turn(content: RandomContent) -> list[Message]:
    answer = {"role": "assistant", "content": content.words(32)}
    return [answer, {"role": "user", "content": [content.text(8)]}]


def never_again(content: RandomContent) -> LoadPlan:
    """It leaves no idle moment in which to write, and every second request has a picture."""
    users = [
        User([_about(content, content.text(800), *[content.image()] * (n % 2), max_tokens=16)])
        for n in range(16)
    ]
    return LoadPlan(users, concurrency=4)

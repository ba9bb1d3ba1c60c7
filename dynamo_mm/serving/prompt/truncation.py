"""Leaves out a chat's oldest turns, until its prompt fits."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from dynamo_mm.errors import RequestError
from dynamo_mm.serving.ask import Chat, Utterance
from dynamo_mm.serving.prompt.builder import BuiltPrompt

_SYSTEM_ROLES = ("system", "developer")


async def fitted(
    chat: Chat, room: int, build: Callable[[Chat], Awaitable[BuiltPrompt]]
) -> BuiltPrompt:
    """The longest prompt of up to `room` tokens, or else the shortest that there is."""
    messages = chat.messages
    question = max((i for i, each in enumerate(messages) if each.role == "user"), default=0)
    starts = _starts(messages, question)

    def from_turn(turn: int) -> Chat:
        older = enumerate(messages[: starts[turn]])
        kept = [each for i, each in older if each.role in _SYSTEM_ROLES or i == question]
        return replace(chat, messages=[*kept, *messages[starts[turn] :]])

    # A bisection, which begins with the whole chat because that usually fits.
    best, turn, low, high = None, 0, 0, len(starts) - 1
    while low < high:
        try:
            built = await build(from_turn(turn))
        except RequestError as error:
            if "maximum context length" not in str(error):
                raise
            built = None
        if built and built.prompt.length <= room:
            best, high = built, turn
        else:
            low = turn + 1
        turn = (low + high) // 2
    return best or await build(from_turn(high))


def _starts(messages: Sequence[Utterance], question: int) -> list[int]:
    """Where a chat can be cut: before a question, and after the last one before an agent's step."""
    starts, lacks_call = {0}, False
    for index in reversed(range(len(messages))):
        role = messages[index].role
        lacks_call = role == "tool" or (lacks_call and role != "assistant")
        if role == ("user" if index <= question else "assistant") and not lacks_call:
            starts.add(index)
    return sorted(starts)

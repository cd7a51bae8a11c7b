"""Conversations between roles, apart from whatever carries the bytes."""

from collections.abc import Callable, Generator, Mapping
from typing import NamedTuple, TypeVar

from flforensics.errors import DecodeError, UnreachableError
from flforensics.records.api import A, Endpoint, Q
from flforensics.records.base import RefusedError

T = TypeVar("T")


class Call(NamedTuple):
    party: str
    endpoint: str
    body: bytes


class Calls(NamedTuple):
    """Made at once. After `enough` have been answered, the rest may be given up as unreachable."""

    calls: tuple[Call, ...]
    enough: int


Answer = bytes | RefusedError | UnreachableError
Exchange = Generator[Calls, list[Answer], T]
Transport = Callable[[Calls], list[Answer]]


def _read(party: str, endpoint: Endpoint[Q, A], answer: Answer) -> A | Exception:
    if isinstance(answer, Exception):
        return answer
    try:
        return endpoint.answer.decode(answer)
    except DecodeError as error:
        return UnreachableError(f"{party} gave an unreadable answer: {error}")


def ask(party: str, endpoint: Endpoint[Q, A], request: Q) -> Exchange[A]:
    [answer] = yield Calls((Call(party, endpoint.name, request.encode()),), 1)
    result = _read(party, endpoint, answer)
    if isinstance(result, Exception):
        raise result
    return result


def ask_each(
    endpoint: Endpoint[Q, A], requests: Mapping[str, Q], enough: int
) -> Exchange[dict[str, A]]:
    """The answers of those parties that gave one."""
    calls = tuple(Call(party, endpoint.name, q.encode()) for party, q in requests.items())
    answers = yield Calls(calls, enough)
    results = {p: _read(p, endpoint, a) for p, a in zip(requests, answers, strict=True)}
    return {party: a for party, a in results.items() if not isinstance(a, Exception)}


def run(exchange: Exchange[T], transport: Transport) -> T:
    try:
        calls = next(exchange)
        while True:
            calls = exchange.send(transport(calls))
    except StopIteration as stop:
        result: T = stop.value
        return result

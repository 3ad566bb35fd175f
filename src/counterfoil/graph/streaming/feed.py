"""`Feed`, which receives a leg's stream parts."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any

from langgraph.types import StreamMode

from counterfoil.graph.loading.loaded_graph import Graph
from counterfoil.graph.streaming.drafts import Draft


class Feed:
    def __init__(self, modes: Sequence[StreamMode], subgraphs: bool, put: Callable[[Any], None]) -> None:
        self.modes, self.subgraphs, self.put = modes, subgraphs, put

    def withdraw(self, drafts: list[Draft]) -> None:
        """Take back messages of an earlier leg. The last goes first, since some clients find each by its position."""
        for draft in reversed(drafts) if "messages" in self.modes else ():
            self.put(draft.removal())

    def parts(self, graph: Graph, input: Any, options: dict[str, Any]) -> AsyncIterator[Any]:
        """Run the graph, yielding its v2 stream parts."""
        parts: AsyncIterator[Any] = graph.astream(input, version="v2", **options)
        return parts

    def blocking_parts(self, graph: Graph, input: Any, options: dict[str, Any]) -> Iterator[Any]:
        """Do as `parts` does, for a graph that has to be run in a thread."""
        parts: Iterator[Any] = graph.stream(input, version="v2", **options)
        return parts


NO_FEED = Feed((), False, lambda _: None)

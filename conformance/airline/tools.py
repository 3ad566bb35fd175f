"""The airline's fourteen tools as plain functions, the same under every runtime."""

from collections.abc import Callable
from typing import Any

from langchain.tools import ToolRuntime

Function = Callable[..., str]
Records = list[dict[str, Any]]


def writing(send: Function) -> list[Function]:
    """`send(runtime, tool, **arguments)` takes a write to the airline."""

    def book_reservation(
        user_id: str,
        origin: str,
        destination: str,
        flight_type: str,
        cabin: str,
        flights: Records,
        passengers: Records,
        payment_methods: Records,
        total_baggages: int,
        nonfree_baggages: int,
        insurance: str,
        runtime: ToolRuntime,
    ) -> str:
        """Book flights and charge for them."""
        return send(
            runtime,
            "book_reservation",
            user_id=user_id,
            origin=origin,
            destination=destination,
            flight_type=flight_type,
            cabin=cabin,
            flights=flights,
            passengers=passengers,
            payment_methods=payment_methods,
            total_baggages=total_baggages,
            nonfree_baggages=nonfree_baggages,
            insurance=insurance,
        )

    def cancel_reservation(reservation_id: str, runtime: ToolRuntime) -> str:
        """Cancel a reservation and refund it."""
        return send(runtime, "cancel_reservation", reservation_id=reservation_id)

    def send_certificate(user_id: str, amount: int, runtime: ToolRuntime) -> str:
        """Give a customer a travel certificate."""
        return send(runtime, "send_certificate", user_id=user_id, amount=amount)

    def update_reservation_baggages(
        reservation_id: str, total_baggages: int, nonfree_baggages: int, payment_id: str, runtime: ToolRuntime
    ) -> str:
        """Change the number of bags and charge for them."""
        return send(
            runtime,
            "update_reservation_baggages",
            reservation_id=reservation_id,
            total_baggages=total_baggages,
            nonfree_baggages=nonfree_baggages,
            payment_id=payment_id,
        )

    def update_reservation_flights(
        reservation_id: str, cabin: str, flights: Records, payment_id: str, runtime: ToolRuntime
    ) -> str:
        """Change the flights or the cabin and settle the difference."""
        return send(
            runtime,
            "update_reservation_flights",
            reservation_id=reservation_id,
            cabin=cabin,
            flights=flights,
            payment_id=payment_id,
        )

    def update_reservation_passengers(reservation_id: str, passengers: Records, runtime: ToolRuntime) -> str:
        """Change who is travelling."""
        return send(runtime, "update_reservation_passengers", reservation_id=reservation_id, passengers=passengers)

    return [
        book_reservation,
        cancel_reservation,
        send_certificate,
        update_reservation_baggages,
        update_reservation_flights,
        update_reservation_passengers,
    ]


def reading(recorded: Callable[[ToolRuntime], str]) -> list[Function]:
    """These change nothing, so they answer straight from the recording."""

    def calculate(expression: str, runtime: ToolRuntime) -> str:
        """Work out a sum."""
        return recorded(runtime)

    def get_reservation_details(reservation_id: str, runtime: ToolRuntime) -> str:
        """Read a reservation."""
        return recorded(runtime)

    def get_user_details(user_id: str, runtime: ToolRuntime) -> str:
        """Read a customer's profile."""
        return recorded(runtime)

    def list_all_airports(runtime: ToolRuntime) -> str:
        """List the airports served."""
        return recorded(runtime)

    def search_direct_flight(origin: str, destination: str, date: str, runtime: ToolRuntime) -> str:
        """Find flights with no stop."""
        return recorded(runtime)

    def search_onestop_flight(origin: str, destination: str, date: str, runtime: ToolRuntime) -> str:
        """Find flights with one stop."""
        return recorded(runtime)

    def think(thought: str, runtime: ToolRuntime) -> str:
        """Note a thought."""
        return recorded(runtime)

    def transfer_to_human_agents(summary: str, runtime: ToolRuntime) -> str:
        """Hand the customer over."""
        return recorded(runtime)

    return [
        calculate,
        get_reservation_details,
        get_user_details,
        list_all_airports,
        search_direct_flight,
        search_onestop_flight,
        think,
        transfer_to_human_agents,
    ]
